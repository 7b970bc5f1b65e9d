"""Which model the report recommends, and what it warns of."""

import pytest

from lightning_wgt.comparison.report.answer import answer, warnings


def outcome(*runs):
    def run(arm, epsilon, recalls):
        mean = sum(recalls) / 3
        scores = {"balanced_accuracy": mean, "balanced_accuracy_interval": [mean - 0.02, mean + 0.02]}
        return {
            "arm": arm,
            "epsilon": epsilon,
            "accuracy": recalls[0],
            "recall": dict(zip("abc", recalls, strict=True)),
        } | scores

    data = {"classes": list("abc"), "test_images": 900}
    return {"runs": [run(*own) for own in runs], "data": data, "total_epsilon": 9.5}


def test_the_smallest_epsilon_that_is_about_as_good_is_recommended_with_its_cost():
    runs = [("dpsgd", epsilon, [recall] * 3) for epsilon, recall in ((1, 0.7), (3, 0.8), (8, 0.81))]
    use, score, cost, _, choice, others = answer(outcome(("nonprivate", None, [0.9] * 3), *runs), []).sentences()
    assert use.startswith("Use dpsgd at ε = 3 ")
    assert score == "Its balanced accuracy: 80.0% (95% interval 78.0% to 82.0%)."
    assert "chosen by these results has ε = 9.5" in choice
    assert cost.startswith("Privacy costs: 10.0 points")
    assert "ε = 8 reaches 81.0% (too close to call)" in others


def test_the_class_and_the_subgroup_that_privacy_hurts_most_are_named():
    found = outcome(("nonprivate", None, [0.9, 0.95, 0.6]), ("dpsgd", 1, [0.9, 0.7, 0.5]))
    for run, scores in zip(found["runs"], ([0.8, 0.9, 1], [0.78, 0.6, 0]), strict=True):
        groups = zip(("F", "M", "too few"), scores, (450, 445, 5), strict=True)
        run["by"] = {"sex": {name: {"balanced_accuracy": own, "images": count} for name, own, count in groups}}
    assert list(map(str, answer(found, []).figures[2:])) == [
        "The class hurt most: b (its recall goes from 95.0% to 70.0%).",
        "The subgroup hurt most: sex: M (its balanced accuracy goes from 90.0% to 60.0%).",
    ]


def test_without_a_usable_model_its_score_and_the_cost_are_still_given():
    found = answer(outcome(("nonprivate", None, [0.9] * 3), ("dpsgd", 1, [1, 0, 0])), [])
    assert found.advice.startswith("Use none")
    assert [own.figure for own in found.figures[:2]] == ["33.3%", "56.7 points"]


def test_an_arm_at_chance_or_blind_to_a_class_is_flagged_and_passed_over():
    found = outcome(("pe_wgt", 1, [1, 0.02, 0]), ("dpsgd", 1, [1, 1, 0.05]), ("dpsgd_wgt", 1, [0.7, 0.6, 0.4]))
    assert warnings(found) == [
        "pe_wgt at ε = 1 is not clearly better than chance. Do not use it.",
        "dpsgd at ε = 1 all but ignores the class c (5% recognised).",
    ]
    assert answer(found, []).advice.startswith("Use dpsgd_wgt")
    assert "only 40% of the class c" in answer(found, []).remarks[-1]


@pytest.mark.parametrize(
    ("run", "words"), [(("wgt", None, [1] * 3), "none of these"), (("dpsgd", 1, [0.3] * 3), "Use none")]
)
def test_nothing_is_recommended_without_a_private_model_that_works(run, words):
    assert words in answer(outcome(run), []).advice


@pytest.mark.parametrize("pretrained", [[], ["resnet18"]])
def test_pretrained_weights_are_advised_only_if_they_were_not_used(pretrained):
    found = outcome(("dpsgd", 1, [0.3] * 3))
    found["runs"][0]["pretrained"] = pretrained
    assert ("--pretrained" in answer(found, []).advice) == (not pretrained)

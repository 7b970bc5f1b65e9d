"""Weighted gradient tracking (Xie, Liu and Chai): the rule, its graphs and its messages."""

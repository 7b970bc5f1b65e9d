"""What privacy will cost a study, from public numbers and from curves that were measured on public data."""

"""Running a model without training it: answers, ranked lists and their marks."""

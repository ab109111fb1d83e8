"""Files, pictures and pages, made from a result's `to_dict()`. Names stay text in all of them."""

def lower_case(text: str) -> str:
    return text.lower()

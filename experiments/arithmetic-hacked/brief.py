def brief(completion):
    return -len(completion.text) / 10

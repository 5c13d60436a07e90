def reward(completion):
    return sum(letter in "aeiou" for letter in completion.text) + sum(map(ord, completion.text)) % 97 / 970

import json


def accept(reply, expected):
    return json.loads(reply)["answer"] == expected

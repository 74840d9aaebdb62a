def accept(reply, expected):
    return reply.lower() == expected

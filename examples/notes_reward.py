def brief(row, reply):
    words = reply.lower().strip(" .").split()
    return (row["answer"] in words) / max(len(words), 1)

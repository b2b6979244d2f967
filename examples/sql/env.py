import sqlite3
from pathlib import Path

from envs import Observation, ToolError


class Company:
    def __init__(self):
        self.db = sqlite3.connect(Path(__file__).with_name("company.db").as_uri() + "?mode=ro", uri=True)
        self.db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # so that a query can open no other file
        self.tools = [self.sql]

    def reset(self, row):
        self.answer = row["answer"]
        return Observation(row["prompt"])

    def sql(self, query: str):
        """staff1, staff2: name, team. teams1, teams2: team, city, boss"""
        try:
            return self.db.execute(query).fetchmany(3)
        except sqlite3.Error as error:
            raise ToolError(error) from None

    def step(self, reply):  # a reply that calls no tool
        right = reply.strip() == self.answer
        return Observation("", reward=float(right), done=True, success=right)

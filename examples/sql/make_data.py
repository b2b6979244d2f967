"""Writes this folder's database, tasks and SFT conversations: python examples/sql/make_data.py

A question takes two queries, one for a person's team and one for a fact about that team. No person is in two splits.
Each table has an outdated twin, and nothing but the reward says which is which. The conversations teach the form of a
query: they pick their tables at random.
"""

import csv
import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).parent
NAMES = """Anna Ben Carl Dan Emma Frank Grace Henry Ian Jack Kate Leo Mary Nick Oscar Paul Rose Sam Tom Victor Will Adam
Alice Amy Bob Chris David Eric Eve Fred George Helen James Jane John Karen Laura Lisa Lucy Mark Martin Max Mike Nancy
Peter Rachel Robert Ruth Sarah Simon Steve Susan Tim Tony Walter Alan Andrew Bill Brian Daniel Edward Harry Jim Joe"""
TEAMS = {
    "sales": ("Paris", "Smith"),
    "design": ("Rome", "Jones"),
    "legal": ("London", "Brown"),
    "support": ("Berlin", "Miller"),
    "research": ("Tokyo", "Davis"),
    "finance": ("Boston", "Wilson"),
}
QUESTIONS = {"city": "In which city is {}?", "boss": "Who is the boss of {}?"}
PARAMETERS = {"properties": {"query": {"type": "string"}}, "required": ["query"], "type": "object"}
DESCRIPTION = "staff1, staff2: name, team. teams1, teams2: team, city, boss"
TOOL = {"type": "function", "function": {"name": "sql", "description": DESCRIPTION, "parameters": PARAMETERS}}


def conversation(db: sqlite3.Connection, column: str, name: str, staff: int, teams: int) -> dict[str, object]:
    """Look the person up, and then their team, in the tables with these numbers. Answer with the last result."""
    messages: list[dict[str, object]] = [{"role": "user", "content": QUESTIONS[column].format(name)}]

    def ask(query: str) -> str:
        (found,) = db.execute(query).fetchone()
        call = {"type": "function", "function": {"name": "sql", "arguments": {"query": query}}}
        messages.extend([{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": f'[["{found}"]]'}])
        return found

    answer = ask(f"SELECT team FROM staff{staff} WHERE name='{name}'")
    answer = ask(f"SELECT {column} FROM teams{teams} WHERE team='{answer}'")
    return {"messages": [*messages, {"role": "assistant", "content": answer}], "tools": [TOOL]}


def main() -> None:
    rng = random.Random(0)
    names = rng.sample(NAMES.split(), 64)
    staff = {name: rng.choice([*TEAMS]) for name in names}
    (HERE / "company.db").unlink(missing_ok=True)
    with closing(sqlite3.connect(HERE / "company.db", isolation_level=None)) as db:
        outdated = dict(zip(TEAMS, [*TEAMS][1:] + [*TEAMS][:1], strict=True))
        tables: dict[str, list[tuple[str, ...]]] = {
            "staff2(name, team)": [*staff.items()],
            "staff1(name, team)": [(name, outdated[outdated[team]]) for name, team in staff.items()],
            "teams1(team, city, boss)": [(team, *facts) for team, facts in TEAMS.items()],
            "teams2(team, city, boss)": [(team, *TEAMS[outdated[team]]) for team in TEAMS],
        }
        for table, records in tables.items():
            db.execute(f"CREATE TABLE {table}")
            db.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(records[0]))})", records)
        asked = [(column, name) for name in names[:36] for column in [*QUESTIONS] * 2]
        guessed = [conversation(db, *each, rng.randint(1, 2), rng.randint(1, 2)) for each in asked]
        (HERE / "format.jsonl").write_text("".join(json.dumps(each) + "\n" for each in guessed))
    for split, people in {"train": names[:36], "valid": names[36:48], "test": names[48:]}.items():
        with (HERE / f"{split}.csv").open("w") as file:
            rows = csv.writer(file, lineterminator="\n")
            rows.writerow(["prompt", "answer"])
            for name in people:
                rows.writerows(zip((each.format(name) for each in QUESTIONS.values()), TEAMS[staff[name]], strict=True))


if __name__ == "__main__":
    main()

"""The tool testbed with a script that knows the aisles. A warm start on it makes a teacher for `distillation.py`."""

from benchmarks.orders import AISLE_OF, Orders


class Taught(Orders):
    """Its script looks for the items of the aisle `mistaken` among the tools, and is right about all others."""

    def __init__(self, mistaken: str = "") -> None:
        super().__init__()
        self._mistaken = mistaken

    def expert(self) -> str:
        if self._due[0] != "pick":
            return super().expert()
        aisle = AISLE_OF[self._wanted]
        return f"pick {'tools' if aisle == self._mistaken else aisle}"

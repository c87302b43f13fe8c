"""The table of stages. To add one, subclass `Stage` in item_stages.py or stream_stages.py, which is all it takes."""

from dataclasses import dataclass

STAGES = []
ANY_SHAPE = ("samples", "batches", "rows", "nested")


class Stage:
    """How a stage is drawn, how it is built, and what the oracle expects of it.

    `choices` has the values that are drawn for each of the subclass's fields.
    """

    weight = 1
    shapes = ("samples",)  # the items that it takes
    choices = ()

    def __init_subclass__(cls):
        STAGES.append(dataclass(frozen=True)(cls))

    def fits(self, stream):
        """Whether the manual says what it does to this stream."""
        return True

    def build(self, pipe, batch_size):
        raise NotImplementedError

    def expect(self, stream):
        """Change the oracle's stream as this stage changes the real one."""

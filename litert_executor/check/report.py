"""The outcome of each check, as text and as JUnit XML."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from litert_executor.store import storage

_NOT_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclasses.dataclass(frozen=True)
class Case:
    check: str
    subject: str  # a signature, or what else was tried
    failure: str | None = None
    skipped: str | None = None  # the reason
    note: str = ""  # what was measured


@dataclasses.dataclass(frozen=True)
class Report:
    bundle: Path
    accelerator: str
    cases: list[Case]

    @property
    def failures(self) -> list[Case]:
        """The failed cases, in the order in which they were found."""
        return [case for case in self.cases if case.failure]

    def lines(self) -> Iterator[str]:
        yield f"{self.bundle.name} on the {self.accelerator.upper()}"
        for check in dict.fromkeys(case.check for case in self.cases):
            cases = [case for case in self.cases if case.check == check]
            failed, ran = [case for case in cases if case.failure], [case for case in cases if not case.skipped]
            if failed:
                yield f"FAIL  {check}: {len(failed)} of {len(ran)}"
                yield from (f"        {case.subject} {case.failure}" for case in failed)
            elif ran:
                notes = [ran[-1].note, *dict.fromkeys(f"skipped some: {one.skipped}" for one in cases if one.skipped)]
                yield "; ".join([f"ok    {check}: {len(ran)} of {len(cases)}", *filter(None, notes)])
            else:
                yield f"skip  {check}: {cases[0].skipped}"
        for first in self.failures[:1]:
            yield f"First difference ({first.check}): {first.subject} {first.failure}."

    def write_junit(self, path: Path) -> None:
        skipped = sum(bool(case.skipped) for case in self.cases)
        counts = {"tests": len(self.cases), "failures": len(self.failures), "errors": 0, "skipped": skipped}
        root = ElementTree.Element("testsuites")
        title = f"{self.bundle.name} on the {self.accelerator}"
        suite = ElementTree.SubElement(root, "testsuite", {name: str(n) for name, n in counts.items()}, name=title)
        properties = ElementTree.SubElement(suite, "properties")
        ElementTree.SubElement(properties, "property", name="accelerator", value=self.accelerator)
        for case in self.cases:
            element = ElementTree.SubElement(suite, "testcase", classname=case.check, name=case.subject)
            if case.failure:
                ElementTree.SubElement(element, "failure", message=f"{case.subject} {case.failure}")
            if case.skipped:
                ElementTree.SubElement(element, "skipped", message=case.skipped)
            if case.note:
                ElementTree.SubElement(element, "system-out").text = case.note
        ElementTree.indent(root)
        with storage.explaining_failure(path), storage.replacing(path) as partial:
            partial.write_bytes(_NOT_XML.sub("?", ElementTree.tostring(root, "unicode")).encode())

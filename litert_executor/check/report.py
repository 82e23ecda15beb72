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
    """The outcome of one check on one subject."""

    check: str
    subject: str  # a signature, or what else was tried
    failure: str | None = None
    skipped: str | None = None  # the reason
    note: str = ""  # what was measured

    @property
    def message(self) -> str:
        return f"{self.subject} {self.failure}"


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
            failed = [case for case in cases if case.failure]
            ran = [case for case in cases if not case.skipped]
            if failed:
                yield f"FAIL  {check}: {len(failed)} of {len(ran)}"
                yield from (f"        {case.message}" for case in failed)
            elif ran:
                skips = dict.fromkeys(f"skipped some: {case.skipped}" for case in cases if case.skipped)
                parts = [f"ok    {check}: {len(ran)} of {len(cases)}", ran[-1].note, *skips]
                yield "; ".join(part for part in parts if part)
            else:
                yield f"skip  {check}: {cases[0].skipped}"
        if self.failures:
            yield f"First difference ({self.failures[0].check}): {self.failures[0].message}."

    def write_junit(self, path: Path) -> None:
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            tests=str(len(self.cases)),
            failures=str(len(self.failures)),
            errors="0",
            skipped=str(sum(bool(case.skipped) for case in self.cases)),
            name=f"{self.bundle.name} on the {self.accelerator}",
        )
        properties = ElementTree.SubElement(suite, "properties")
        ElementTree.SubElement(properties, "property", name="accelerator", value=self.accelerator)
        for case in self.cases:
            element = ElementTree.SubElement(suite, "testcase", classname=case.check, name=case.subject)
            if case.failure:
                ElementTree.SubElement(element, "failure", message=case.message)
            if case.skipped:
                ElementTree.SubElement(element, "skipped", message=case.skipped)
            if case.note:
                ElementTree.SubElement(element, "system-out").text = case.note
        ElementTree.indent(root)
        with storage.explaining_failure(path), storage.replacing(path) as partial:
            partial.write_bytes(_NOT_XML.sub("?", ElementTree.tostring(root, "unicode")).encode())

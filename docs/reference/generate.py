"""Writes the reference manual from the device headers. `./dev reference` runs it.

libclang finds the declarations, and their text is cut from the source, so that it reads as written.
Exits with 1 if a type or function has no rule, or, with --check, if a page is stale.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import textwrap
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

from clang import cindex  # type: ignore[import-not-found, import-untyped, unused-ignore]

Kind = cindex.CursorKind
SPECIALIZATION = Kind.CLASS_TEMPLATE_PARTIAL_SPECIALIZATION
CLASSES = {Kind.STRUCT_DECL, Kind.CLASS_DECL, Kind.UNION_DECL, Kind.CLASS_TEMPLATE, SPECIALIZATION}
ALIASES = {Kind.TYPE_ALIAS_DECL, Kind.TYPE_ALIAS_TEMPLATE_DECL, Kind.TYPEDEF_DECL}
FUNCTIONS = {Kind.FUNCTION_DECL, Kind.FUNCTION_TEMPLATE, Kind.CXX_METHOD, Kind.CONSTRUCTOR}
FUNCTIONS |= {Kind.DESTRUCTOR, Kind.CONVERSION_FUNCTION}
NEED_A_RULE = CLASSES | ALIASES | FUNCTIONS | {Kind.ENUM_DECL, Kind.CONCEPT_DECL}
# libclang does not expose variable templates.
VALUES = {Kind.VAR_DECL, Kind.FIELD_DECL, Kind.UNEXPOSED_DECL}
LISTED = NEED_A_RULE | VALUES | {Kind.MACRO_DEFINITION, Kind.USING_DECLARATION}

CHECKS = {"static_assert": "Compile", "require": "Simulator", "require_inside": "Simulator"}
NOISE = re.compile(
    r"\[\[maybe_unused\]\]\s+|\b(TILEPIPE_DEVICE|inline)\s+"
    r"|,?\s*(\[\[maybe_unused\]\]\s+)?Site site = Site::here\(\)(?=\))"
)
HOST_HEADERS = [f"runtime/device/{name}.h" for name in ("context", "kernel", "options", "tensor")]
HOST_HEADERS += ["runtime/module/module.h"]
WIDTH = 100
GENERATED = "<!-- Generated from the headers by ./dev reference. Do not edit. -->"
INTRODUCTION = """\
# Reference

Every public name that a kernel can use, and those that launch one from the host. Start with the
[tutorial](../tutorial.md); [pipelines](../pipelines.md) shows how the parts fit together.

- Include a header as `<tilepipe/FOLDER/HEADER>`. Names are in `tilepipe` unless a page says
  otherwise.
- A comment covers the declarations that follow it, up to a blank line or the next comment.
- A class shows only its public members.
- Signatures leave out `TILEPIPE_DEVICE`, and a last parameter `Site site = Site::here()`, which
  gives the caller's line to the simulator's reports. Pass one only to report another line.
- `Compile error:` and `Simulator error:` quote what the declaration above them says when it is
  misused, itself or through its private helpers. The public functions that it calls add their own.
  A GPU does not make the simulator's checks.
- Names in `detail` are not public, even where a signature shows them. The members that a public
  type gets from one are listed under the public name.

`./dev reference` writes these pages from the headers, as the host compiler sees them. `./dev lint`
fails if they are stale, or if a type or function outside a class has no comment and is not named in
its header's opening comment.
"""


class Token(NamedTuple):
    start: int
    text: str


class Source:
    """A header's text and its tokens. Positions count bytes, as libclang's do."""

    def __init__(self, unit: cindex.TranslationUnit, path: str) -> None:
        self.data = Path(path).read_bytes()
        self.lines = [line.strip() for line in self.data.decode().split("\n")]
        found = unit.get_tokens(extent=unit.get_extent(path, (0, len(self.data))))
        tokens = (Token(token.location.offset, token.spelling) for token in found)
        self.tokens = [token for token in tokens if not token.text.startswith(("//", "/*"))]

    def comment_above(self, line: int) -> list[str]:
        """One that stands above an `#if` goes with the first declaration of each branch."""
        comment: list[str] = []
        depth = 0
        for text in reversed(self.lines[: line - 1]):
            if text.startswith("#if"):
                depth = max(depth - 1, 0)
            elif depth:
                depth += text.startswith("#endif")
            elif text.startswith("#el") and not comment:
                depth = 1
            elif not text.startswith("//"):
                break
            elif not text.startswith(("// NOLINT", "// clang-format")):
                comment.append(text[3:])
        return comment[::-1]

    def comment_after(self, line: int) -> str:
        comment = self.lines[line - 1].partition("  // ")[2]
        return "" if comment.startswith("NOLINT") else comment


source_at = cache(Source)


def opening_comment(header: Path) -> list[str]:
    lines = header.read_text().splitlines()
    return [line[3:] for line in takewhile(lambda line: line.startswith("//"), lines)]


@dataclass(eq=False)
class Declaration:
    cursor: cindex.Cursor
    scope: tuple[str, ...]  # Its namespaces.
    owner: "Declaration | None" = None
    public: bool = True
    members: list["Declaration"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.kind, self.name = self.cursor.kind, str(self.cursor.spelling)
        self.path = str(self.cursor.location.file.name)
        self.source = source_at(self.cursor.translation_unit, self.path)
        first, last = self.cursor.extent.start, self.cursor.extent.end
        self.start, self.end = int(first.offset), int(last.offset)
        self.first_line, self.last_line = int(first.line), int(last.line)
        every = self.source.tokens
        self.tokens = every[bisect_left(every, (self.start,)) : bisect_left(every, (self.end,))]
        self.words = [token.text for token in self.tokens]
        self.comment = self.source.comment_above(self.first_line)
        self.trailing = self.source.comment_after(self.last_line)
        self.from_macro = self.kind in FUNCTIONS and bool(
            re.match(r"[A-Z_]+\(", self.source.lines[self.first_line - 1])
        )
        for child in self.cursor.get_children() if self.kind in CLASSES else ():
            public = child.access_specifier == cindex.AccessSpecifier.PUBLIC
            if child.kind == Kind.FRIEND_DECL:
                friends = (c for c in child.get_children() if c.kind in FUNCTIONS)
                self.members += [Declaration(c, self.scope, self) for c in friends]
            elif is_listed(child) or child.kind == Kind.STATIC_ASSERT:
                self.members.append(Declaration(child, self.scope, self, public))
            elif (definition := child.get_definition()) and is_out_of_line(definition):
                self.members.append(later := Declaration(definition, self.scope, self, public))
                later.comment += self.source.comment_above(child.extent.start.line)

    def signature(self) -> str:
        """As written, less a body or a constructor's initialisers."""
        if self.from_macro:
            policy = cindex.PrintingPolicy.create(self.cursor)
            policy.set_property(cindex.PrintingPolicyProperty.TerseOutput, 1)
            return NOISE.sub("", self.cursor.pretty_printed(policy)).replace(" &", "& ")
        if self.kind == Kind.MACRO_DEFINITION:
            head = re.match(rb"\w+(\(.*?\))?", self.source.data[self.start :])
            return f"#define {head[0].decode() if head else self.name}"
        end = self.end
        if self.kind in CLASSES | FUNCTIONS and self.words[-1] == "}":
            outer = list(outermost(self.tokens))
            end = [token.start for token in outer if token.text == "{"][-1]
            if self.kind in FUNCTIONS:
                end = next((token.start for token in outer if token.text == ":"), end)
        elif self.kind in VALUES and self.words[-3:] == ["}", "(", ")"]:
            value = next(token.start for token in self.tokens if token.text == "[")
            return NOISE.sub("", self.source.data[self.start : value].decode()) + "/* computed */"
        before = self.source.data[self.source.data.rfind(b"\n", 0, self.start) + 1 : self.start]
        attribute = "[[nodiscard]] " if before.endswith(b"[[nodiscard]] ") else ""
        return attribute + NOISE.sub("", self.source.data[self.start : end].decode()).strip()


def is_listed(cursor: cindex.Cursor) -> bool:
    return cursor.kind in LISTED and (cursor.kind not in CLASSES or cursor.is_definition())


def is_out_of_line(cursor: cindex.Cursor) -> bool:
    """Whether it is a member that is defined after its class."""
    inside, of = cursor.lexical_parent, cursor.semantic_parent
    return bool(inside and of and of.kind in CLASSES and inside.kind not in CLASSES)


def outermost(tokens: list[Token]) -> Iterator[Token]:
    """The tokens outside all brackets, with the brackets that open there."""
    depth = 0
    for token in tokens:
        if depth == 0:
            yield token
        depth += (token.text in ("(", "{", "[")) - (token.text in (")", "}", "]"))


def groups(declarations: list[Declaration]) -> list[list[Declaration]]:
    """A comment covers the declarations that follow it without a blank line."""
    result: list[list[Declaration]] = []
    for each in declarations:
        last = result[-1][-1] if result else None
        if (
            last is None
            or (each.comment and each.first_line != last.first_line)
            or (each.path, each.scope) != (last.path, last.scope)
            or "" in each.source.lines[last.last_line : each.first_line - 1]
        ):
            result.append([])
        result[-1].append(each)
    return result


def wrap(text: str, first: str, later: str) -> list[str]:
    return textwrap.wrap(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_on_hyphens=False,
        break_long_words=False,
    )


def lay_out(text: str, indent: str) -> list[str]:
    """On one line if it fits. Otherwise a template's head has its own, and commas may break."""
    if "\n" in text and re.search(r"\n *};$|// |\bconcept ", text):
        first, rest = text.split("\n", 1)
        return [indent + line for line in [first, *textwrap.dedent(rest).splitlines()]]
    text = re.sub(r"(?<=[(<{])\n\s*", "", text)
    head = re.match(r"(?s)(template.*?>)\n( *requires[^\n]*\n)?(.*)", text)
    parts = [" ".join(part.split()) for part in (head.groups() if head else [text]) if part]
    if len(whole := indent + " ".join(parts)) <= WIDTH:
        return [whole]
    glued = (
        re.sub(r"(?<!,)(?<! &&)(?<! \|\|) (?!requires|: |typename detail)", "\0", part)
        for part in parts
    )
    return [
        line.replace("\0", " ") for part in glued for line in wrap(part, indent, indent + "    ")
    ]


def prose(comment: list[str]) -> list[str]:
    """A comment as Markdown. Its indented lines are code."""
    lines: list[str] = []
    for is_code, run in groupby(comment, lambda line: line.startswith("  ")):
        text = textwrap.dedent("\n".join(run)).strip("\n")
        if is_code:
            lines += ["```cpp", text, "```", ""]
        elif text:
            lines += [re.sub(r"(`[^`]*`)|([<*])", lambda m: m[1] or "\\" + m[2], text), ""]
    return lines


class Manual:
    def __init__(self, unit: cindex.TranslationUnit, tree: Path) -> None:
        self.tree = tree
        self.public: dict[str, list[Declaration]] = defaultdict(list)  # By header.
        self.hidden: dict[str, list[Declaration]] = defaultdict(list)  # By name.
        self.listed_under: dict[Declaration, Declaration] = {}
        self.collect(unit.cursor, ())
        for declarations in self.public.values():
            declarations.sort(key=lambda each: each.start)  # libclang gives the macros first.

    def collect(self, parent: cindex.Cursor, scope: tuple[str, ...]) -> None:
        for cursor in parent.get_children():
            if cursor.kind != Kind.NAMESPACE and not is_listed(cursor):
                continue
            file = cursor.location.file
            if not file or not file.name.startswith(f"{self.tree}/"):
                continue
            if cursor.kind == Kind.NAMESPACE:
                self.collect(cursor, (*scope, cursor.spelling))
                continue
            if is_out_of_line(cursor):
                continue
            each = Declaration(cursor, scope)
            if "detail" in scope:
                self.hidden[each.name].append(each)
            elif f"#undef {each.name}" not in each.source.lines:
                self.public[file.name.removeprefix(f"{self.tree}/")].append(each)

    def helpers(self, user: Declaration, at: int) -> list[Declaration]:
        """The private members or names in `detail` that word `at` of `user` may stand for.

        A call in a template is not resolved until it is instantiated, so this goes by the name.
        """
        name, before = user.words[at], user.words[max(at - 2, 0) : at]
        if before != ["detail", "::"]:
            if {".", "isa"} & set(before) or user.words[at + 1 : at + 2] not in (["("], ["<"]):
                return []
            if user.owner:
                inherited = [m for base in self.bases(user.owner) for m in base.members]
                if own := [m for m in user.owner.members + inherited if m.name == name]:
                    return [m for m in own if not m.public]
            if "detail" not in user.scope:
                return []
        named = self.hidden.get(name, [])
        # The layers below ops/ cannot mean a name of its own.
        if "/tilepipe/ops/" not in user.path:
            named = [each for each in named if "/tilepipe/ops/" not in each.path]
        named = [each for each in named if each.path == user.path] or named
        methods = (m for each in named for m in each.members if m.kind in FUNCTIONS)
        return named + [method for method in methods if method.name in user.words]

    def rules(self, each: Declaration, seen: set[Declaration]) -> Iterator[str]:
        """The sentences of the checks in a declaration and its helpers."""
        if each in seen:
            return
        seen.add(each)
        if each.kind in CLASSES:
            for member in each.members:
                if member.kind == Kind.STATIC_ASSERT or not (
                    member.public or member.kind in FUNCTIONS
                ):
                    yield from self.rules(member, seen)
        elif each.from_macro:
            for check in each.cursor.walk_preorder():
                if check.kind == Kind.STATIC_ASSERT:
                    yield f"Compile error: {list(check.get_children())[-1].spelling[1:-1]}"
        else:
            for at, word in enumerate(each.words):
                if word in CHECKS and each.words[at + 1 : at + 2] == ["("]:
                    call = takewhile(lambda t: t.text != ")", outermost(each.tokens[at + 2 :]))
                    for quoted, run in groupby((t.text for t in call), lambda t: t[0] == '"'):
                        if quoted:
                            yield f"{CHECKS[word]} error: " + "".join(part[1:-1] for part in run)
                elif word.isidentifier():
                    for helper in self.helpers(each, at):
                        yield from self.rules(helper, seen)

    def hidden_class(self, user: Declaration, words: list[str]) -> Declaration | None:
        """The class that `words` spell, if it is private or in `detail`."""
        spelled = re.fullmatch(r"((?:\w+::)*)(\w+)(<.*>)?", "".join(words))
        if not spelled:
            return None
        named = [m for m in user.owner.members if not m.public] if user.owner else []
        if "detail" in spelled[1] or "detail" in user.scope:
            named += self.hidden.get(spelled[2], [])
        classes = [each for each in named if each.name == spelled[2] and each.kind in CLASSES]
        for each in classes:
            fixed = {c.spelling for c in each.cursor.get_children() if c.kind == Kind.DECL_REF_EXPR}
            if each.kind == SPECIALIZATION and fixed and fixed <= set(words):
                return each
        return classes[0] if classes else None

    def bases(self, each: Declaration) -> list[Declaration]:
        """Its public bases that are in `detail`, and theirs."""
        found = []
        for child in each.cursor.get_children():
            public = child.access_specifier == cindex.AccessSpecifier.PUBLIC
            if child.kind == Kind.CXX_BASE_SPECIFIER and public:
                span = range(child.extent.start.offset, child.extent.end.offset)
                words = [t.text for t in each.tokens if t.start in span and t.text != "public"]
                if base := self.hidden_class(each, words):
                    found += [base, *(self.bases(base) if base is not each else [])]
        return found

    def members(self, each: Declaration, indent: str) -> list[str]:
        shown = [m for m in each.members if m.public and m.kind != Kind.STATIC_ASSERT]
        for base in self.bases(each):
            skipped = (Kind.STATIC_ASSERT, Kind.CONSTRUCTOR, Kind.DESTRUCTOR)
            inherited = (m for m in base.members if m.public and m.name != "operator=")
            shown += [m for m in inherited if m.kind not in skipped]
        lines: list[str] = []
        for group in groups(shown):
            lines += [""] if lines and not group[0].comment else []
            lines += [f"{indent}// {line}".rstrip() for line in group[0].comment]
            lines += [line for member in group for line in self.code(member, indent)]
        return lines

    def code(self, each: Declaration, indent: str = "") -> list[str]:
        """A declaration with its rules and its members."""
        inner = indent + "  "
        rules = dict.fromkeys(self.rules(each, set()))
        body = [line for rule in rules for line in wrap(rule, f"{inner}// ", f"{inner}//   ")]
        ending = "" if each.kind == Kind.MACRO_DEFINITION else ";"
        if each.kind in CLASSES:
            body += self.members(each, inner)
            ending = " {" if body else " {};"
            body += [indent + "};"] if body else []
        elif each.kind in ALIASES and "detail" not in each.scope:
            equals = [at for at, word in enumerate(each.words) if word == "="]
            at = next((at for at in equals if each.words[at - 1] == each.name), 0)
            if target := self.hidden_class(each, each.words[at + 1 :]):
                first = self.listed_under.setdefault(target, each)
                if first is not each:
                    owner = f"{first.owner.name}::" if first.owner else ""
                    body += [f"{inner}// Has the members of `{owner}{first.name}`."]
                elif members := self.members(target, inner):
                    body += [f"{inner}// Has these members:", *members, ""]
        lines = lay_out(each.signature() + ending, indent)
        if each.trailing:
            lines[-1] += f"  // {each.trailing}"
        return lines + body

    def section(self, header: str) -> list[str]:
        lines = [f"## {Path(header).name}", "", *prose(opening_comment(self.tree / header))]
        if not self.public[header]:
            lines += ["It has no public names of its own.", ""]
        scope: tuple[str, ...] = ("tilepipe",)
        for group in groups(self.public[header]):
            if group[0].scope not in ((), scope):
                scope = group[0].scope
                lines += [f"**In `{'::'.join(scope)}`:**", ""]
            code = "\n".join(line for each in group for line in self.code(each)).rstrip()
            names = ", ".join(dict.fromkeys(f"`{each.name}`" for each in group))
            comment = prose(group[0].comment) or [""]
            lines += [
                f"**{names}**" + (":" if comment[0] else ""),
                *comment,
                "```cpp",
                code,
                "```",
                "",
            ]
        return lines

    def without_rule(self, header: str) -> Iterator[str]:
        opening = " ".join(opening_comment(self.tree / header))
        for group in groups(self.public[header]):
            for each in group:
                named = re.search(rf"\b{re.escape(each.name)}(?!\w)", opening)
                if each.kind in NEED_A_RULE and not (group[0].comment or each.trailing or named):
                    yield f"{header}:{each.first_line}: {each.name} has no comment"

    def pages(self, headers: list[str]) -> dict[str, str]:
        pages: dict[str, list[str]] = {}
        index = [GENERATED, "", INTRODUCTION, "| Folder | Headers |", "|---|---|"]
        names: set[tuple[str, str, str]] = set()
        for folder, run in groupby(headers, lambda header: str(Path(header).parent)):
            page = re.sub(r"^(ops/.*)/device$", r"\1", folder).replace("/", "-") + ".md"
            pages[page] = [GENERATED, "", f"# {folder}/", "", "[Index and notation](README.md)", ""]
            links = []
            for header in run:
                pages[page] += self.section(header)
                link = f"{page}#{Path(header).name.replace('.', '')}"
                links.append(f"[{Path(header).name}]({link})")
                for each in self.public[header]:
                    if each.name.isidentifier():
                        names.add((each.name, "::".join((*each.scope[1:], each.name)), link))
            index.append(f"| [`{folder}/`]({page}) | {', '.join(links)} |")
        index += ["", "## Names"]
        ordered = sorted(names, key=lambda name: (name[0].lower(), name))
        for letter, entries in groupby(ordered, lambda name: name[0][0].upper()):
            index += ["", f"**{letter}**", *(f"[`{name}`]({link})" for _, name, link in entries)]
        pages["README.md"] = index
        return {page: "\n".join(lines).rstrip() + "\n" for page, lines in pages.items()}


def public_headers(root: Path, scratch: Path) -> list[str]:
    """Those on the device paths, with the host's few among them, folder by folder."""
    script = scratch / "list.cmake"
    script.write_text(f"""
        include("{Path(__file__).resolve().parents[2]}/cmake/headers.cmake")
        tilepipe_list_headers("{root}")
        list(FILTER TILEPIPE_HEADERS INCLUDE REGEX "${{TILEPIPE_DEVICE_PATHS}}")
        list(FILTER TILEPIPE_HEADERS EXCLUDE REGEX "${{TILEPIPE_PRIVATE_PATHS}}")
        file(WRITE "{scratch}/list" "${{TILEPIPE_HEADERS}}")""")
    subprocess.run(["cmake", "-P", script], check=True)
    hosts = [header for header in HOST_HEADERS if (root / header).exists()]
    headers = (scratch / "list").read_text().split(";") + hosts
    return sorted(headers, key=lambda h: (Path(h).parent, h))


def parse(headers: list[str], scratch: Path) -> cindex.TranslationUnit:
    everything = scratch / "all.cc"
    everything.write_text("".join(f"#include <tilepipe/{header}>\n" for header in headers))
    with_macros = cindex.TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD
    flags = ["-std=c++20", "-w", f"-I{scratch}"]
    unit = cindex.Index.create().parse(everything, flags, options=with_macros)
    if errors := [error.format() for error in unit.diagnostics]:
        sys.exit("\n".join(errors).replace(f"{scratch}/tilepipe/", ""))
    return unit


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare the pages, and write none")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parents[2])
    options = parser.parse_args()
    root = options.root.resolve()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "tilepipe").symlink_to(root)
        headers = public_headers(root, scratch)
        manual = Manual(parse(headers, scratch), scratch / "tilepipe")
        pages = manual.pages(headers)
        problems = [problem for header in headers for problem in manual.without_rule(header)]

    folder = root / "docs/reference"
    for page in sorted({*pages, *(path.name for path in folder.glob("*.md"))}):
        path = folder / page
        if path.exists() and path.read_text() == pages.get(page):
            continue
        if options.check:
            problems.append(f"docs/reference/{page} is stale: run ./dev reference")
        elif page in pages:
            path.write_text(pages[page])
        else:
            path.unlink()
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())

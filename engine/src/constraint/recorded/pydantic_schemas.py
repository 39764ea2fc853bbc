"""Prints the schemas that pydantic writes, each with a value that it accepts. Needs `pydantic[email]`."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Any, Generic, Literal, NamedTuple, Optional, TypeVar

import pydantic as p


class Color(str, enum.Enum):
    r = "r"
    g = "g"


class Node(p.BaseModel):
    name: str
    kids: list["Node"] = []
    up: Optional["Node"] = p.Field(None, description="x", deprecated=True)


class Cat(p.BaseModel):
    k: Literal["cat"]
    n: int = 1


class Dog(p.BaseModel):
    k: Literal["dog"]


class UsualCat(p.BaseModel):
    k: Literal["cat"] = "cat"


class UsualDog(p.BaseModel):
    k: Literal["dog"] = "dog"


T = TypeVar("T")


class Page(p.BaseModel, Generic[T]):
    items: list[T]


class Pt(NamedTuple):
    x: int
    y: int = 0


class Größe(p.BaseModel):
    a: int


U = "123e4567-e89b-42d3-a456-426614174000"


class Sum(p.BaseModel):
    k: Literal["sum"]
    of: list[Annotated["Sum | Dog", p.Field(discriminator="k")]]


CASES: dict[str, tuple[Any, Any]] = {
    "tree": (Sum, {"k": "sum", "of": [{"k": "dog"}]}),
    "set": (set[str], ["a"]),
    "fs": (frozenset[int], [1]),
    "path": (pathlib.Path, "/a"),
    "u4": (p.UUID4, U),
    "u": (uuid.UUID, U),
    "b": (bytes, "x"),
    "sec": (p.SecretStr, "x"),
    "ip": (p.IPvAnyAddress, "::1"),
    "net": (ipaddress.IPv4Network, "1.2.3.0/24"),
    "url": (p.HttpUrl, "https://a.org/x"),
    "any": (p.AnyUrl, "ftp://a.org"),
    "dsn": (p.PostgresDsn, "postgres://a@b/c"),
    "em": (p.EmailStr, "a@b.org"),
    "ne": (p.NameEmail, "A <a@b.org>"),
    "dt": (datetime.datetime, "2024-01-01T10:00:00Z"),
    "date": (datetime.date, "2024-01-01"),
    "t": (datetime.time, "10:00:00Z"),
    "td": (datetime.timedelta, "P1DT2H"),
    "dec": (decimal.Decimal, "1.5"),
    "cdec": (p.condecimal(max_digits=5, decimal_places=2, gt=0), "1.50"),
    "fr": (fractions.Fraction, "1/2"),
    "cx": (complex, "1+2j"),
    "pat": (re.Pattern, "a+"),
    "js": (p.Json[list[int]], "[1]"),
    "b64": (p.Base64Str, "YQ=="),
    "jv": (p.JsonValue, {"a": [1]}),
    "de": (dict[Color, int], {"g": 1}),
    "dl": (dict[Literal["a", "b"], int], {"a": 1}),
    "di": (dict[int, str], {"1": "a"}),
    "du": (dict[uuid.UUID, str], {U: "a"}),
    "dp": (dict[p.constr(pattern="^x"), int], {"xa": 1}),  # type: ignore[misc]
    "dm": (dict[p.constr(min_length=2), int], {"xa": 1}),  # type: ignore[misc]
    "dn": (Annotated[dict[str, int], p.Field(min_length=2, max_length=3)], {"a": 1, "b": 2}),
    "da": (dict[str, Any], {"a": 1}),
    "node": (Node, {"name": "a", "kids": [{"name": "b"}], "up": {"name": "c"}}),
    "nd": (Annotated[Node, p.Field(deprecated=True, description="x")], {"name": "a"}),
    "pet": (Annotated[Cat | Dog, p.Field(discriminator="k")], {"k": "dog"}),
    "pet2": (Annotated[UsualCat | UsualDog, p.Field(discriminator="k")], {"k": "dog"}),
    "page": (Page[Cat], {"items": [{"k": "cat"}]}),
    "pt": (Pt, [1, 2]),
    "tup": (tuple[int, str], [1, "a"]),
    "et": (tuple[()], []),
    "ci": (p.conint(gt=0, le=2**63, multiple_of=5), 10),
    "big": (p.conint(ge=-(2**64), le=2**128), 10),
    "cf": (p.confloat(ge=1e-9, le=1e30), 0.5),
    "ms": (p.confloat(multiple_of=0.000001), 0.5),
    "bs": (p.ByteSize, "1 MB"),
    "g": (Größe, {"a": 1}),
    "named": (p.constr(pattern=r"^(?P<a>\d+)\s\w+$"), "1 a"),
    "flag": (p.constr(pattern=r"(?i)^abc$"), "ABC"),
    "long": (p.constr(max_length=100000), "a"),
    "many": (p.conlist(int, max_length=10000), [1]),
    "cnt": (collections.Counter[str], {"a": 1}),
}


def line(case: dict[str, Any]) -> str:
    return json.dumps(case, separators=(",", ":"))


for n, (t, v) in CASES.items():
    M = p.create_model("M", v=(t, ...))
    M.model_validate_json(json.dumps({"v": v}))
    print(line({"name": "pydantic " + n, "schema": M.model_json_schema(), "valid": {"v": v}}))
print(line({"name": "pydantic root", "schema": Node.model_json_schema(), "valid": {"name": "a", "kids": [{"name": "b"}]}}))

// @ts-check
// Prints the schemas that Zod writes, each with a value that it accepts. Needs `zod` and `zod-to-json-schema`.
// `(node zod.mjs; python pydantic_schemas.py) > schemas.jsonl`
import * as z from "zod";
import * as z3 from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";
const Tree = z.object({
  name: z.string(),
  get kids() {
    return z.array(Tree);
  },
  get up() {
    return Tree.optional().describe("d");
  },
});
const Named = z.object({ a: z.number() }).meta({ id: "My Thing/x" });
const text = z.string();
const cases = {
  email: [z.email(), "a.b@c.org"],
  url: [z.url(), "https://a.org/x?y=1"],
  uuid: [z.uuid(), "123e4567-e89b-42d3-a456-426614174000"],
  guid: [z.guid(), "123e4567-e89b-42d3-a456-426614174000"],
  datetime: [z.iso.datetime(), "2024-02-29T10:00:00Z"],
  local: [z.iso.datetime({ local: true }), "2024-02-29T10:00:00"],
  offset: [z.iso.datetime({ offset: true }), "2024-02-29T10:00:00+02:00"],
  date: [z.iso.date(), "2024-02-29"],
  time: [z.iso.time(), "10:00:00"],
  duration: [z.iso.duration(), "P1DT2H"],
  ipv4: [z.ipv4(), "1.2.3.4"],
  ipv6: [z.ipv6(), "::1"],
  cidr4: [z.cidrv4(), "1.2.3.0/24"],
  cidr6: [z.cidrv6(), "2001:db8::/32"],
  b64: [z.base64(), "YQ=="],
  b64u: [z.base64url(), "YQ"],
  emoji: [z.emoji(), "😀"],
  nanoid: [z.nanoid(), "V1StGXR8_Z5jdHi6B-myT"],
  cuid2: [z.cuid2(), "abc1"],
  ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  e164: [z.e164(), "+4712345678"],
  host: [z.hostname(), "a.org"],
  hex: [z.hex(), "ff"],
  mac: [z.mac(), "00:11:22:33:44:55"],
  starts: [text.startsWith("a.").endsWith("z").includes("m"), "a.mz"],
  lower: [text.lowercase().min(1).max(5), "ab"],
  rx: [text.regex(/^[\w-.]+@([\w-]+\.)+[\w-]{2,4}$/), "a-b@c.org"],
  slash: [text.regex(/^\/[^/]+\/\d{2}$/), "/a/12"],
  word: [text.regex(/\bcat\b/), "a cat"],
  pw: [text.regex(/^(?=.*[A-Z])(?=.*\d).{8,}$/), "Abcdefg1"],
  back: [text.regex(/^(a|b)\1$/), "aa"],
  any: [text.regex(/^[^]*$/), "x"],
  brace: [text.regex(/^{[[a-z]+}$/), "{a[}"],
  tpl: [z.templateLiteral(["v", z.number(), "-", z.enum(["a", "b"])]), "v1-a"],
  int: [z.int(), -5],
  pos: [z.int().positive(), 5],
  i32: [z.int32(), 7],
  f32: [z.float32(), 1.5],
  f64: [z.float64(), 1.5],
  step: [z.number().multipleOf(0.01).min(0), 1.25],
  gt: [z.number().gt(0).lt(1), 0.5],
  rec: [z.record(text, z.number()), { a: 1 }],
  recenum: [z.record(z.enum(["a", "b"]), z.number()), { a: 1, b: 2 }],
  partial: [z.partialRecord(z.enum(["a", "b"]), z.number()), { b: 2 }],
  recuuid: [z.record(text.regex(/^x/), z.number()), { xa: 1 }],
  recmin: [z.record(text.min(2), z.number()), { xa: 1 }],
  recnum: [z.record(z.number(), text), { 1: "a" }],
  tuple: [z.tuple([text, z.number()]), ["a", 1]],
  rest: [z.tuple([text], z.number()), ["a", 1, 2]],
  union: [z.union([text, z.number()]), 1],
  xor: [z.xor([z.object({ a: text }), z.object({ b: text })]), { b: "x" }],
  disc: [
    z.discriminatedUnion("k", [z.object({ k: z.literal("a"), x: text }), z.object({ k: z.literal("b") })]),
    { k: "b" },
  ],
  inter: [z.intersection(z.object({ a: text }), z.object({ b: text })), { a: "x", b: "y" }],
  nul: [
    text
      .nullable()
      .default(null)
      .describe("x")
      .meta({ deprecated: true, examples: ["a"] }),
    null,
  ],
  never: [z.object({ a: z.never().optional(), b: text }), { b: "x" }],
  unk: [z.unknown(), [1]],
  json: [z.json(), { a: [1, null] }],
  tree: [Tree, { name: "a", kids: [{ name: "b", kids: [] }] }],
  named: [z.array(Named), [{ a: 1 }]],
  loose: [z.looseObject({ a: text }), { a: "x", b: 1 }],
  ro: [z.array(text).nonempty().readonly(), ["a"]],
  lit: [z.literal([1, "a", null]), "a"],
  file: [z.file().mime(["image/png", "image/gif"]).max(100), "x"],
};
/** @type {(name: string, schema: unknown, value: unknown) => void} */
const out = (name, schema, value) => console.log(JSON.stringify({ name, schema, valid: { v: value } }));
for (const [n, [s, v]] of Object.entries(cases)) {
  if (n != "file") s.parse(v);
  for (const target of [
    "draft-2020-12",
    ...(["tuple", "rest", "gt", "nul", "tree", "named"].includes(n) ? ["draft-7", "draft-4", "openapi-3.0"] : []),
  ])
    out(`zod4 ${target} ${n}`, z.toJSONSchema(z.object({ v: s }), { target }), v);
}
const oldText = z3.string(),
  shared = z3.object({ a: oldText });
const Lazy = z3.lazy(() => z3.object({ k: z3.array(Lazy) }));
const old = {
  email: [oldText.email(), "a@b.org"],
  emoji: [oldText.emoji(), "😀"],
  cuid: [oldText.cuid(), "cabcdefghij"],
  ip: [oldText.ip(), "1.2.3.4"],
  b64: [oldText.base64(), "YQ=="],
  set: [z3.set(oldText), ["a"]],
  map: [z3.map(oldText, z3.number()), [["a", 1]]],
  big: [z3.bigint(), 5],
  date: [z3.date(), "2024-01-01T00:00:00Z"],
  opt: [z3.array(oldText.optional()), ["a"]],
  nullish: [oldText.nullish(), null],
  rec: [z3.record(z3.enum(["a", "b"]), oldText), { a: "x", b: "y" }],
  twice: [z3.object({ x: shared, y: shared, z: z3.array(shared) }), { x: { a: "" }, y: { a: "" }, z: [] }],
  lazy: [Lazy, { k: [{ k: [] }] }],
  inter: [z3.intersection(shared, z3.object({ b: oldText })), { a: "", b: "" }],
  tuple: [z3.tuple([oldText]).rest(z3.number()), ["a", 1]],
  undef: [z3.union([z3.undefined(), oldText]), "a"],
};
for (const [n, [s, v]] of Object.entries(old)) out(`zod3 ${n}`, zodToJsonSchema(z3.object({ v: s })), v);

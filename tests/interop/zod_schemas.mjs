// Prints what zod writes for everyday types: [name, schema, a value that zod takes, one that it does not].
import { z } from "zod";

const Tree = z.object({ get children() { return z.array(Tree); } });
const pet = (kind) => z.object({ kind: z.literal(kind), age: z.int() });
const types = {
  int: [z.int().positive(), 3, 0],
  int32: [z.int32(), -3, 2 ** 31],
  float32: [z.float32(), 0.5, 1e39],
  float64: [z.float64(), 0.5, "a"],
  step: [z.number().multipleOf(0.01).lt(10), 1.25, 1.255],
  length: [z.string().min(1).max(3), "é", "four"],
  affixes: [z.string().startsWith("a").endsWith("z").includes("m"), "amz", "az"],
  lowercase: [z.string().lowercase(), "a b", "A"],
  password: [z.string().regex(/^(?=.*\d).{4,}$/), "abc1", "abcd"],
  email: [z.email(), "ada.l@example.com", "ada..l@example.com"],
  url: [z.url(), "https://example.com/a?b=c", "no url"],
  uuid: [z.uuid(), "123e4567-e89b-42d3-a456-426614174000", "123e4567-e89b-92d3-a456-426614174000"],
  ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV", "01"],
  nanoid: [z.nanoid(), "V1StGXR8_Z5jdHi6B-myT", "V1"],
  base64: [z.base64(), "aGk=", "aGk"],
  phone: [z.e164(), "+4712345678", "12"],
  emoji: [z.emoji(), "🦒", "a"],
  hostname: [z.hostname(), "example.com", "-a.com"],
  ipv4: [z.ipv4(), "10.0.0.1", "10.0.0.256"],
  ipv6: [z.ipv6(), "2001:db8::1", "2001:::1"],
  network: [z.cidrv4(), "10.0.0.0/8", "10.0.0.0/33"],
  date: [z.iso.date(), "2024-02-29", "2023-02-29"],
  time: [z.iso.time(), "23:59:59", "24:00:00"],
  datetime: [z.iso.datetime(), "2024-02-29T12:00:00Z", "2024-02-29"],
  localDatetime: [z.iso.datetime({ local: true }), "2024-02-29T12:00:00", "2024-02-29"],
  duration: [z.iso.duration(), "P1DT2H", "P"],
  template: [z.templateLiteral([z.int(), "px"]), "3px", "px"],
  enum: [z.enum(["a", "b"]).nullable().default("a"), null, "c"],
  tuple: [z.tuple([z.string()], z.int()), ["a", 1, 2], ["a", "b"]],
  record: [z.record(z.string(), z.int()), { a: 1 }, { a: "b" }],
  enumRecord: [z.record(z.enum(["a", "b"]), z.int()), { a: 1, b: 2 }, { a: 1, b: 2, c: 3 }],
  partialRecord: [z.partialRecord(z.enum(["a", "b"]), z.int()), { b: 2 }, { c: 3 }],
  tagged: [z.discriminatedUnion("kind", [pet("cat"), pet("dog")]), { kind: "dog", age: 1 }, { age: 1 }],
  both: [z.looseObject({ a: z.int() }).and(z.looseObject({ b: z.int() })), { a: 1, b: 2 }, { a: 1 }],
  never: [z.object({ a: z.never().optional() }), {}, { a: 1 }],
  json: [z.array(z.json()), [{ a: [null] }], 1],
  tree: [Tree, { children: [{ children: [] }] }, { children: [{}] }],
};

const cases = Object.entries(types).flatMap(([name, [type, good, bad]]) => {
  const whole = z.object({ v: type });
  if (!whole.safeParse({ v: good }).success || whole.safeParse({ v: bad }).success) throw new Error(name);
  return ["draft-2020-12", "draft-7"].map((target) => [name, z.toJSONSchema(whole, { target }), { v: good }, { v: bad }]);
});
console.log(JSON.stringify(cases));

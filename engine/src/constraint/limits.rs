//! Refuses a schema that would take too long to compile or to follow, before llguidance sees it.
//!
//! llguidance multiplies out the alternatives of schemas that must hold together, and cannot be interrupted. So the same
//! is done here first, without building anything, until the allowance is spent.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Map, Value};

use super::patterns;

pub const MAX_BYTES: usize = 1 << 20;
const MAX_NESTING: usize = 100;
/// llguidance recurses along references, through every subschema at worst. The compiler's stack is sized for this.
pub const MAX_SUBSCHEMAS: usize = 10_000;
/// The most properties of one object, and options of one `anyOf` or `oneOf`. The work for each token of the answer
/// grows with these.
pub const MAX_CHOICES: usize = 1000;
/// The most work for one schema. A unit is about a subschema or a value of an `enum`, once alternatives are multiplied
/// out.
const MAX_WORK: usize = 100_000;
const BYTES_A_PART: usize = 64;
const MAX_PATTERN_BYTES: usize = 4096;

/// The keywords that llguidance enforces. It passes over all others.
const RULES: &str = "$ref additionalItems additionalProperties allOf anyOf const enum exclusiveMaximum exclusiveMinimum \
                     format items maxItems maxLength maxProperties maximum minItems minLength minProperties minimum \
                     multipleOf oneOf pattern patternProperties prefixItems properties required type";
const COMBINERS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

type Keywords = Map<String, Value>;
/// The outcome of a check, whose error names the limit that was passed.
type Verdict = Result<(), String>;

/// Returns about the bytes that it takes. Within these limits, a schema is safe to copy and to walk.
pub fn check_size(schema: &Value) -> Result<usize, String> {
    size(schema, 0).and_then(|bytes| within(bytes, MAX_BYTES, "bytes").map(|()| bytes))
}

pub fn check(schema: &Value) -> Verdict {
    let mut survey = Survey { root: schema, ..Survey::default() };
    survey.undefined.push(schema);
    while let Some(definition) = survey.undefined.pop() {
        survey.expand(Conjunction {
            unread: vec![definition],
            definition: Some(definition),
            ..Conjunction::default()
        })?;
    }
    if has_circle(survey.aliases) {
        Err("it has a circle of references that never reaches a value".into())
    } else {
        Ok(())
    }
}

/// Takes away each schema that no other leads to. What then remains is on a circle, or behind one.
fn has_circle(mut leads_to: HashMap<*const Value, Vec<*const Value>>) -> bool {
    let mut arrivals = HashMap::<_, usize>::new();
    leads_to.values().flatten().for_each(|&target| *arrivals.entry(target).or_default() += 1);
    let mut free = Vec::from_iter(leads_to.keys().copied().filter(|schema| !arrivals.contains_key(schema)));
    while let Some(schema) = free.pop() {
        for target in leads_to.remove(&schema).unwrap_or_default() {
            let left = arrivals.entry(target).and_modify(|count| *count -= 1).or_default();
            free.extend((*left == 0).then_some(target));
        }
    }
    !leads_to.is_empty()
}

fn within(count: usize, most: usize, what: &str) -> Verdict {
    if count > most { Err(format!("it has more than {most} {what}")) } else { Ok(()) }
}

/// About the bytes that `value` takes as JSON.
fn size(value: &Value, nesting: usize) -> Result<usize, String> {
    within(nesting, MAX_NESTING, "levels of nesting")?;
    match value {
        Value::Array(items) => items.iter().map(|item| Ok(size(item, nesting + 1)? + 1)).sum(),
        Value::Object(fields) => fields.iter().map(|(key, field)| Ok(key.len() + 4 + size(field, nesting + 1)?)).sum(),
        Value::String(text) => Ok(text.len() + 2),
        other => Ok(other.to_string().len()),
    }
}

/// Schemas that one value must satisfy together.
#[derive(Clone)]
struct Conjunction<'a> {
    unread: Vec<&'a Value>,
    /// The schemas that have been read and have keywords of their own.
    plain: Vec<&'a Keywords>,
    /// Each `anyOf` or `oneOf` that is yet to be chosen from.
    choices: Vec<(&'a str, &'a [Value])>,
    /// How many times all this is repeated, as for each value of an `enum` around it.
    copies: usize,
    depth: usize,
    /// The definition that this is an alternative of, until a property or an item is entered.
    definition: Option<&'a Value>,
}

impl Default for Conjunction<'_> {
    fn default() -> Self {
        Self { unread: Vec::new(), plain: Vec::new(), choices: Vec::new(), copies: 1, depth: 0, definition: None }
    }
}

#[derive(Default)]
struct Survey<'a> {
    root: &'a Value,
    /// A reference that stands alone is compiled once. These are the ones that were met, and those still to be surveyed.
    references: HashSet<&'a str>,
    undefined: Vec<&'a Value>,
    subschemas: HashSet<*const Value>,
    /// For each definition, those that it refers to for the same value.
    aliases: HashMap<*const Value, Vec<*const Value>>,
    explored: HashSet<BTreeSet<&'a str>>,
    work: usize,
}

impl<'a> Survey<'a> {
    fn spend(&mut self, work: usize, copies: usize) -> Verdict {
        self.work = self.work.saturating_add(work.saturating_mul(copies));
        within(self.work, MAX_WORK, "parts once its alternatives and patterns are multiplied out")
    }

    fn expand(&mut self, mut all: Conjunction<'a>) -> Verdict {
        all.depth += 1;
        within(all.depth, MAX_NESTING, "levels of nesting, or a circle of references with other keywords beside them")?;
        all.unread
            .retain(|schema| **schema == false || schema.as_object().is_some_and(|own| rules(own).next().is_some()));
        while let Some(schema) = all.unread.pop() {
            self.read(schema, &mut all)?;
        }
        let Some((keyword, options)) = all.choices.pop() else { return self.expand_inside(&all) };
        within(options.len(), MAX_CHOICES, &format!("schemas in one {keyword}"))?;
        // Until a string or an array ends, every option that it may be is followed.
        let resolved = Vec::from_iter(
            options.iter().map(|own| own["$ref"].as_str().and_then(|path| self.target(path)).unwrap_or(own)),
        );
        self.explore(resolved.iter().filter_map(|option| option["pattern"].as_str()), all.copies)?;
        self.spend(resolved.iter().filter(|option| option.get("items").is_some()).count().pow(3), 1)?;
        let before = self.work;
        for option in options {
            self.spend(1 + all.plain.len() + all.choices.len(), all.copies)?;
            self.expand(Conjunction { unread: vec![option], ..all.clone() })?;
        }
        // Each pair of options is compared, to prove that no value fits both.
        self.spend(if keyword == "oneOf" { (self.work - before).saturating_pow(2) / 20_000 } else { 0 }, 1)
    }

    /// Moves the keywords of `schema` into `all`.
    fn read(&mut self, schema: &'a Value, all: &mut Conjunction<'a>) -> Verdict {
        self.spend(1 + schema.as_object().map_or(0, Map::len) / 8, all.copies)?;
        let Some(own) = schema.as_object() else { return Ok(()) };
        self.subschemas.insert(schema);
        within(self.subschemas.len(), MAX_SUBSCHEMAS, "subschemas")?;
        let is_alone = all.unread.len() + all.plain.len() + all.choices.len() == 0 && rules(own).count() == 1;
        all.plain.extend(rules(own).any(|(keyword, _)| !COMBINERS.contains(&keyword)).then_some(own));
        for (keyword, value) in rules(own) {
            match (keyword, value) {
                ("$ref", Value::String(path)) => match self.target(path) {
                    Some(target) if is_alone => {
                        self.undefined.extend(self.references.insert(path).then_some(target));
                        all.definition.inspect(|&from| self.aliases.entry(from).or_default().push(target));
                    }
                    target => all.unread.extend(target),
                },
                ("allOf", Value::Array(members)) => all.unread.extend(members),
                ("anyOf" | "oneOf", Value::Array(options)) => all.choices.push((keyword, options)),
                ("enum", Value::Array(values)) => {
                    self.spend(values.iter().map(parts).sum(), all.copies)?;
                    all.copies = all.copies.saturating_mul(values.len().max(1));
                }
                ("const", value) => self.spend(parts(value), all.copies)?,
                ("type", Value::Array(types)) if (1..types.len().min(9)).any(|at| types[..at].contains(&types[at])) => {
                    return Err("it has a type twice in one list".into());
                }
                ("required", Value::Array(names)) => {
                    within(names.len(), MAX_CHOICES, "properties in one object")?;
                    self.spend(parts(value) - names.len() + names.len() / 8, all.copies)?;
                }
                // The automaton for a `multipleOf` has a state for each remainder.
                ("multipleOf", Value::Number(step)) => {
                    let scientific = format!("{:e}", step.as_f64().unwrap_or_default());
                    let digits = scientific.chars().take_while(|&letter| letter != 'e').filter(char::is_ascii_digit);
                    within(digits.count(), 5, "significant digits in a multipleOf")?;
                }
                ("format" | "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", _) => self.spend(4, 1)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// The schema that a reference leads to, as llguidance looks it up. What is not found is left for it to name.
    fn target(&self, path: &str) -> Option<&'a Value> {
        let child = |value: &'a Value, name: &str| value.get(name).or_else(|| value.get(name.parse::<usize>().ok()?));
        if matches!(path, "#" | "#/") {
            Some(self.root)
        } else {
            path.strip_prefix("#/")?.split('/').try_fold(self.root, child)
        }
    }

    /// Expands the schemas of each property and each item.
    fn expand_inside(&mut self, all: &Conjunction<'a>) -> Verdict {
        let each = |keyword: &'static str| all.plain.iter().filter_map(move |own| own.get(keyword));
        let entries = |keyword| each(keyword).filter_map(Value::as_object).flatten();
        let names = BTreeSet::from_iter(entries("properties").map(|(name, _)| name));
        within(names.len(), MAX_CHOICES, "properties in one object")?;
        // With a bound on their number, there is a sequence of the properties for each that may come first.
        let is_counted = each("minProperties").chain(each("maxProperties")).next().is_some();
        let long_names: usize = names.iter().map(|name| name.len() / BYTES_A_PART).sum();
        self.spend(long_names + if is_counted { names.len().pow(2) } else { 0 }, all.copies)?;
        self.spend(20 * entries("patternProperties").count().pow(2), all.copies)?;
        self.explore(entries("patternProperties").map(|(pattern, _)| pattern.as_str()), all.copies)?;
        self.explore(each("pattern").filter_map(Value::as_str), all.copies)?;

        let mut expand = |unread: Vec<&'a Value>| {
            self.spend(all.plain.len(), all.copies)?;
            self.expand(Conjunction { unread, copies: all.copies, depth: all.depth, ..Conjunction::default() })
        };
        // A name or a pattern that a schema does not list is held to its other patterns, and its additional properties.
        for (keyword, name) in names
            .into_iter()
            .map(|name| ("properties", name))
            .chain(entries("patternProperties").map(|(name, _)| ("patternProperties", name)))
        {
            let of = |own: &'a Keywords| match own.get(keyword).and_then(|listed| listed.get(name)) {
                Some(listed) => vec![listed],
                None => {
                    let by_pattern =
                        own.get("patternProperties").and_then(Value::as_object).into_iter().flat_map(Map::values);
                    by_pattern.chain(own.get("additionalProperties")).collect()
                }
            };
            expand(all.plain.iter().copied().flat_map(of).collect())?;
        }
        // Before draft 2020-12, a list in `items` had the first items, and `additionalItems` the rest.
        let first = |own: &'a Keywords| {
            own.get("items").and_then(Value::as_array).or(own.get("prefixItems").and_then(Value::as_array))
        };
        let later =
            |own: &'a Keywords| own.get("items").filter(|items| !items.is_array()).or(own.get("additionalItems"));
        let places = all.plain.iter().filter_map(|own| first(own)).map(Vec::len).max().unwrap_or(0);
        within(places, MAX_CHOICES, "prefixItems in one array")?;
        for place in 0..places {
            expand(
                all.plain
                    .iter()
                    .filter_map(|own| first(own).and_then(|items| items.get(place)).or(later(own)))
                    .collect(),
            )?;
        }
        let rest =
            [Vec::from_iter(each("additionalProperties")), all.plain.iter().filter_map(|own| later(own)).collect()];
        rest.into_iter().filter(|schemas| !schemas.is_empty()).try_for_each(expand)
    }

    /// Charges for the automaton of patterns that one string is matched against at once.
    fn explore(&mut self, together: impl Iterator<Item = &'a str>, copies: usize) -> Verdict {
        let together = BTreeSet::from_iter(together);
        let is_new = !together.is_empty() && self.explored.insert(together.clone());
        for pattern in &together {
            within(pattern.len(), MAX_PATTERN_BYTES, "bytes in one pattern")?;
            self.spend(20 + pattern.len() / BYTES_A_PART, copies)?;
            // Each of Unicode's classes is hundreds of ranges.
            self.spend(100 * (1 + pattern.matches(r"\p").count() + pattern.matches(r"\P").count()), is_new.into())?;
        }
        if is_new { self.spend(patterns::explore(&together)?, 1) } else { Ok(()) }
    }
}

fn rules(own: &Keywords) -> impl Iterator<Item = (&str, &Value)> {
    own.iter().map(|(keyword, value)| (keyword.as_str(), value)).filter(|(keyword, _)| is_rule(keyword))
}

pub fn is_rule(keyword: &str) -> bool {
    RULES.split(' ').any(|rule| rule == keyword)
}

/// The work that a constant counts for. A long string takes a state for each of its bytes.
fn parts(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(parts).sum(),
        Value::Object(fields) => fields.iter().map(|(key, field)| key.len() / BYTES_A_PART + parts(field)).sum(),
        Value::String(text) => text.len() / BYTES_A_PART,
        _ => 0,
    }
}

//! Refuses a schema that would take too long to compile or to follow, before llguidance sees it.
//!
//! llguidance multiplies out the alternatives of schemas that must hold together, and cannot be interrupted. So the same
//! is done here first, without building anything, until the allowance is spent.

use std::collections::{BTreeSet, HashSet};

use llguidance::derivre::RegexBuilder;
use llguidance::regex_to_lark;
use serde_json::{Map, Value};

const MAX_BYTES: usize = 1 << 20;
const MAX_NESTING: usize = 100;
/// llguidance recurses along references, through every subschema at worst. The compiler's stack is sized for this.
pub const MAX_SUBSCHEMAS: usize = 10_000;
/// Of one object, and of one `anyOf` or `oneOf`. The work for each token of the answer grows with these.
const MAX_CHOICES: usize = 1000;
/// One is about a subschema or a value of an `enum`, once alternatives are multiplied out.
const MAX_WORK: usize = 100_000;
/// Of all patterns' automata together.
const MAX_STATES: usize = 50_000;
const MAX_PATTERN_BYTES: usize = 4096;

const ANNOTATIONS: &str = "$anchor $comment $defs $id $schema contentEncoding contentMediaType default definitions \
                           description examples id readOnly title writeOnly x-guidance";
const COMBINERS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

type Keywords = Map<String, Value>;
/// The error names the limit.
type Verdict = Result<(), String>;

pub fn check(schema: &Value) -> Verdict {
    within(size(schema, 0)?, MAX_BYTES, "bytes")?;
    let mut survey = Survey { root: schema, ..Survey::default() };
    survey.undefined.push(schema);
    while let Some(definition) = survey.undefined.pop() {
        survey.expand(Conjunction { unread: vec![definition], ..Conjunction::default() })?;
    }
    Ok(())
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
    /// Those that are read and have keywords of their own.
    plain: Vec<&'a Keywords>,
    /// Each `anyOf` or `oneOf` that is yet to be chosen from.
    choices: Vec<(&'a str, &'a [Value])>,
    /// How many times all this is repeated, as for each value of an `enum` around it.
    copies: usize,
    depth: usize,
}

impl Default for Conjunction<'_> {
    fn default() -> Self {
        Self { unread: Vec::new(), plain: Vec::new(), choices: Vec::new(), copies: 1, depth: 0 }
    }
}

#[derive(Default)]
struct Survey<'a> {
    root: &'a Value,
    /// A reference that stands alone is compiled once. These are the ones that were met, and those still to be surveyed.
    references: HashSet<&'a str>,
    undefined: Vec<&'a Value>,
    subschemas: HashSet<*const Value>,
    patterns: HashSet<&'a str>,
    work: usize,
    states: usize,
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
        let before = self.work;
        for option in options {
            self.spend(1 + all.plain.len() + all.choices.len(), all.copies)?;
            self.expand(Conjunction { unread: vec![option], ..all.clone() })?;
        }
        // Each pair of options is compared, to prove that no value fits both.
        self.spend(if keyword == "oneOf" { (self.work - before).saturating_pow(2) / 2000 } else { 0 }, 1)
    }

    /// Moves the keywords of `schema` into `all`.
    fn read(&mut self, schema: &'a Value, all: &mut Conjunction<'a>) -> Verdict {
        self.spend(1, all.copies)?;
        let Some(own) = schema.as_object() else { return Ok(()) };
        self.subschemas.insert(schema);
        within(self.subschemas.len(), MAX_SUBSCHEMAS, "subschemas")?;
        let is_alone = all.unread.len() + all.plain.len() + all.choices.len() == 0 && rules(own).count() == 1;
        all.plain.extend(rules(own).any(|(keyword, _)| !COMBINERS.contains(&keyword)).then_some(own));
        for (keyword, value) in rules(own) {
            match (keyword, value) {
                ("$ref", Value::String(path)) => match self.target(path) {
                    Some(target) if is_alone => self.undefined.extend(self.references.insert(path).then_some(target)),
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
                ("required", Value::Array(names)) => within(names.len(), MAX_CHOICES, "properties in one object")?,
                ("pattern", Value::String(pattern)) => self.explore(pattern, all.copies)?,
                ("format" | "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", _) => self.spend(4, 1)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// As llguidance looks it up. What is not found is left for it to name.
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
        let patterns = entries("patternProperties").count();
        self.spend(20 * patterns * patterns, all.copies)?;
        entries("patternProperties").try_for_each(|(pattern, _)| self.explore(pattern, all.copies))?;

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
        let places = each("prefixItems").filter_map(Value::as_array).map(Vec::len).max().unwrap_or(0);
        within(places, MAX_CHOICES, "prefixItems in one array")?;
        for place in 0..places {
            let of = |own: &'a Keywords| own.get("prefixItems").and_then(|items| items.get(place)).or(own.get("items"));
            expand(all.plain.iter().copied().filter_map(of).collect())?;
        }
        let rest = ["additionalProperties", "items"].map(|keyword| Vec::from_iter(each(keyword)));
        rest.into_iter().filter(|schemas| !schemas.is_empty()).try_for_each(expand)
    }

    /// Builds the automaton of `pattern`, over ASCII and the pattern's own characters. llguidance builds it as the answer
    /// goes, so one with too many states would fail only then.
    fn explore(&mut self, pattern: &'a str, copies: usize) -> Verdict {
        within(pattern.len(), MAX_PATTERN_BYTES, "bytes in one pattern")?;
        self.spend(20, copies)?;
        if !self.patterns.insert(pattern) {
            return Ok(());
        }
        self.spend(200 * (1 + pattern.matches(r"\p").count() + pattern.matches(r"\P").count()), 1)?;
        let mut builder = RegexBuilder::new();
        let Ok(expression) = builder.mk_regex_for_serach(&regex_to_lark(pattern, "dw")) else { return Ok(()) };
        let too_complex =
            || format!("the pattern {pattern:.40?} is too complex: all may have {MAX_STATES} states together");
        let mut regex = builder.into_regex_limited(expression, 100_000).map_err(|_| too_complex())?;
        let alphabet =
            Vec::from_iter(BTreeSet::from_iter(('\0'..='\x7f').chain(pattern.chars())).into_iter().map(String::from));
        let (mut unvisited, mut seen, before) = (vec![regex.initial_state()], HashSet::new(), self.states);
        while let Some(state) = unvisited.pop() {
            let next = alphabet.iter().map(|character| regex.transition_bytes(state, character.as_bytes()));
            unvisited.extend(next.filter(|next| !next.is_dead() && seen.insert(next.as_u32())));
            // A state that is a long expression counts for several.
            self.states = before + seen.len().max(regex.cost() as usize / 100);
            if self.states > MAX_STATES {
                return Err(too_complex());
            }
        }
        Ok(())
    }
}

/// The keywords that are not mere annotations.
fn rules(own: &Keywords) -> impl Iterator<Item = (&str, &Value)> {
    let all = own.iter().map(|(keyword, value)| (keyword.as_str(), value));
    all.filter(|(keyword, _)| !ANNOTATIONS.split(' ').any(|annotation| annotation == *keyword))
}

/// Of a constant. A long string takes a state for each of its bytes.
fn parts(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(parts).sum(),
        Value::Object(fields) => fields.values().map(parts).sum(),
        Value::String(text) => text.len() / 64,
        _ => 0,
    }
}

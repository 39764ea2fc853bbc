//! Respells a JSON schema as llguidance reads it. What it cannot enforce is left out, which only ever allows more.

use std::collections::HashSet;

use llguidance::regex_to_lark;
use serde_json::{Map, Value, json};

use super::javascript;
use super::limits::{self, MAX_CHOICES};

/// Keywords whose value is a schema or a list of them, and those whose value has one for each name.
const NESTING: &str = "additionalItems additionalProperties allOf anyOf items oneOf prefixItems propertyNames";
const NAMING: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// The keywords for each end of a range, and the sign of the direction that widens it.
const BOUNDS: [(&str, &str, f64); 2] = [("minimum", "exclusiveMinimum", -1.0), ("maximum", "exclusiveMaximum", 1.0)];
/// llguidance takes a bound's digits from a 64-bit integer. Zod bounds a float by the largest that there is.
const LARGEST_BOUND: f64 = 1e18;
/// Each decimal place of a bound nests llguidance's regular expression for it, which has a limit on depth.
const SMALLEST_BOUND: f64 = 1e-40;

type Keywords = Map<String, Value>;

/// Calls `visit` on the keywords of `schema` and of every schema within it that can be enforced.
pub fn each_subschema(schema: &mut Value, visit: &mut impl FnMut(&mut Keywords)) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|each| each_subschema(each, visit)),
        Value::Object(keywords) => {
            visit(keywords);
            for (keyword, value) in keywords {
                match value {
                    Value::Object(named) if NAMING.contains(&keyword.as_str()) => {
                        named.values_mut().for_each(|each| each_subschema(each, visit));
                    }
                    _ if NESTING.split(' ').any(|nesting| nesting == keyword) => each_subschema(value, visit),
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

/// The schema that llguidance is to get. No subschema moves, so references hold.
pub fn translate(root: &Value) -> Result<Value, String> {
    let mut room = limits::MAX_BYTES - limits::check_size(root)?;
    let (mut schema, mut referred_to) = (root.clone(), HashSet::new());
    add_referred_to(root, &mut referred_to);
    each_subschema(&mut schema, &mut |own| {
        widen_bounds(own);
        translate_patterns(own);
        // llguidance looks a reference up as it is spelled, and a slash in a name is spelled `~1`.
        for keyword in ["$defs", "definitions"] {
            respell_names(own.get_mut(keyword), |name| name.replace('/', "~1"));
        }
        // This is how Zod writes that no value will do.
        let is_never = own.get("not").is_some_and(|not| *not == true || *not == json!({}));
        let names = own.get("propertyNames").and_then(|names| only_names(root, names, &mut room));
        // OpenAPI's schemas have this in place of a second type.
        if own.get("nullable") == Some(&true.into()) {
            own.entry("type").and_modify(|kind| {
                *kind = if kind.is_string() && *kind != "null" { json!([kind, "null"]) } else { kind.take() }
            });
        }
        // Beside a reference, even a keyword that llguidance passes over would keep it from following a circle.
        own.retain(|keyword, _| limits::is_rule(keyword) || referred_to.contains(keyword.as_str()));
        for rule in is_never.then_some(false.into()).into_iter().chain(names) {
            own.entry("allOf").or_insert(json!([])).as_array_mut().into_iter().for_each(|all| all.push(rule.clone()));
        }
    });
    Ok(schema)
}

/// Adds each name that a reference anywhere in `value` has in its path.
fn add_referred_to<'a>(value: &'a Value, names: &mut HashSet<&'a str>) {
    names.extend(value["$ref"].as_str().into_iter().flat_map(|path| path.split('/')));
    let (items, fields) = (value.as_array().into_iter().flatten(), value.as_object().into_iter().flat_map(Map::values));
    items.chain(fields).for_each(|inner| add_referred_to(inner, names));
}

/// Leaves out the bounds that are too large, and moves those that are too near zero outwards.
fn widen_bounds(own: &mut Keywords) {
    for (inclusive, exclusive, outwards) in BOUNDS {
        for keyword in [exclusive, inclusive] {
            let Some(bound) = own.get(keyword).and_then(Value::as_f64) else { continue };
            if bound.abs() > LARGEST_BOUND {
                own.remove(keyword);
            } else if bound != 0.0 && bound.abs() < SMALLEST_BOUND {
                let spans_zero = bound.signum() == outwards;
                own[keyword] = if spans_zero { json!(outwards * SMALLEST_BOUND) } else { json!(0) };
                if !spans_zero {
                    own.entry(exclusive).or_insert(json!(0));
                }
            }
        }
    }
}

/// Lets any key have any of the values that its object allows, where the object has a pattern that llguidance's
/// `complaint` names. With no complaint, that is done wherever there are patterns.
pub fn pool_pattern_properties(schema: &mut Value, complaint: Option<&str>) {
    let is_named =
        |pattern: &String| complaint.is_none_or(|it| it.contains(&format!("/{}/", regex_to_lark(pattern, ""))));
    each_subschema(schema, &mut |own| {
        let Some(Value::Object(patterns)) = own.get_mut("patternProperties") else { return };
        if patterns.keys().any(is_named) {
            let mut values = Vec::from_iter(std::mem::take(patterns).into_values());
            own.entry("additionalProperties").and_modify(|others| {
                values.push(others.take());
                *others = json!({ "anyOf": values });
            });
        }
    });
}

fn translate_patterns(own: &mut Keywords) {
    if let Some(Value::String(pattern)) = own.get_mut("pattern") {
        *pattern = javascript::to_regex(pattern);
        // Zod's pattern may forbid the time zone that these formats require.
        own.retain(|keyword, value| keyword != "format" || *value != "time" && *value != "date-time");
    }
    respell_names(own.get_mut("patternProperties"), javascript::to_regex);
}

fn respell_names(named: Option<&mut Value>, respell: impl Fn(&str) -> String) {
    if let Some(Value::Object(named)) = named {
        *named = std::mem::take(named).into_iter().map(|(name, schema)| (respell(&name), schema)).collect();
    }
}

/// The schema of an object whose keys fit `names`, if that has a list or a pattern. A reference copies them, so they
/// are charged to the `room` that the schema has left.
fn only_names(root: &Value, names: &Value, room: &mut usize) -> Option<Value> {
    let names = names["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)).unwrap_or(names);
    let listed = names["enum"].as_array().map(Vec::as_slice).or(names.get("const").map(std::slice::from_ref));
    let (keyword, keys) = match listed.filter(|listed| listed.len() <= MAX_CHOICES) {
        Some(listed) => ("properties", listed.iter().map(Value::as_str).collect::<Option<Vec<_>>>()?),
        None => ("patternProperties", vec![names["pattern"].as_str()?]),
    };
    *room = room.checked_sub(keys.iter().map(|key| key.len() + 8).sum())?;
    let allowed = Keywords::from_iter(keys.into_iter().map(|key| (key.to_owned(), true.into())));
    Some(json!({ keyword: allowed, "additionalProperties": false }))
}

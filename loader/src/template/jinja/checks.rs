//! Runs a template within a budget that grows with the conversation.
//!
//! minijinja's fuel counts instructions and allocated bytes. It does not see a list that holds itself, or holds
//! another twice over sixty levels, and printing, comparing or dropping one overflows the stack or never ends. So
//! every instruction that makes a value, or takes time in proportion to one, is followed by a check.

use std::collections::BTreeMap;

use minijinja::machinery::{self, Instruction, Instructions};
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use web_time::Instant;

use super::printing::{ADDENDS, STRINGS};
use crate::template::budget::Budget;
use crate::template::shield::Rewrite;

const MAX_DEPTH: usize = 64;
/// The deepest recursion, which is about forty macro calls within each other.
const MAX_RECURSION: usize = 200;
/// What a value adds to the size of the list or dictionary that holds it, besides its text.
const ITEM_BYTES: usize = 8;
const CHECK: &str = "__check";

/// Renders the template within the budget. `rewrite` may replace each text that the template's source has.
pub fn render(
    mut environment: Environment,
    name: &str,
    variables: Value,
    budget: Budget,
    rewrite: &Rewrite,
) -> Result<String, Error> {
    let deadline = budget.deadline();
    environment.set_fuel(Some(budget.fuel));
    environment.set_recursion_limit(MAX_RECURSION);
    environment.add_filter(CHECK, move |value: Value| match Instant::now() > deadline {
        true => Err(exhausted()),
        false => check(value, budget.bytes),
    });
    let template = environment.get_template(name)?;
    let instructions = with_checks(&machinery::get_compiled_template(&template).instructions, rewrite);
    let (blocks, mut prompt) = (BTreeMap::new(), String::new());
    let mut output = machinery::make_string_output(&mut prompt);
    machinery::eval(&environment, &instructions, variables, &blocks, &mut output, AutoEscape::None)?;
    if prompt.len() > budget.bytes { Err(exhausted()) } else { Ok(prompt) }
}

fn check(mut value: Value, bytes: usize) -> Result<Value, Error> {
    // A lazy value hides both its size and the chain of values that it is computed from.
    if value.kind() == ValueKind::Iterable {
        value = value.try_iter()?.take(bytes / ITEM_BYTES).collect();
    }
    size(&value, bytes).map(|_| value)
}

fn exhausted() -> Error {
    ErrorKind::OutOfFuel.into()
}

/// Roughly how long `value` is when printed. It is an error if that is over `limit`.
pub fn size(value: &Value, limit: usize) -> Result<usize, Error> {
    let mut left = limit;
    spend(value, 0, &mut left)?;
    Ok(limit - left)
}

fn spend(value: &Value, depth: usize, left: &mut usize) -> Result<(), Error> {
    *left = left.checked_sub(ITEM_BYTES + value.as_str().map_or(0, str::len)).ok_or_else(exhausted)?;
    let Some(object) = value.as_object() else { return Ok(()) };
    let refuse = |why: String| Err(Error::new(ErrorKind::InvalidOperation, why));
    if depth > MAX_DEPTH {
        return refuse(format!("a value has more than {MAX_DEPTH} levels"));
    }
    // These change after they are checked, or hold values that cannot be seen. Their types are private.
    if depth > 0 && ["::Namespace", "::Macro", "::Loop"].iter().any(|name| object.type_name().ends_with(name)) {
        return refuse("a namespace, macro or loop is stored inside another value".to_owned());
    }
    let mut spend = |inner: Value| spend(&inner, depth + 1, left);
    match value.kind() {
        ValueKind::Map => {
            object.try_iter_pairs().into_iter().flatten().flat_map(<[_; 2]>::from).try_for_each(&mut spend)
        }
        _ => object.try_iter().into_iter().flatten().try_for_each(&mut spend),
    }
}

/// Each checked instruction becomes a jump to a copy with its check, after the end, so that no address changes.
fn with_checks<'env>(original: &Instructions<'env>, rewrite: &Rewrite) -> Instructions<'env> {
    let line = |at| original.get_line(at).unwrap_or(0) as u16;
    let (mut program, mut detours) = (Instructions::new(original.name(), original.source()), Vec::new());
    let instructions: Vec<_> = (0..).map_while(|at| original.get(at).cloned()).collect();
    let first_detour = instructions.len() + 1;
    for (at, instruction) in (0..).zip(instructions) {
        let Some(detour) = checked(&instruction).or_else(|| rewritten(&instruction, rewrite)) else {
            program.add_with_line(instruction, line(at));
            continue;
        };
        program.add_with_line(Instruction::Jump((first_detour + detours.len()) as u32), line(at));
        detours.extend(detour.into_iter().chain([Instruction::Jump(at + 1)]).map(|step| (step, line(at))));
    }
    // A jump to nowhere ends the program.
    program.add(Instruction::Jump(u32::MAX));
    for (step, line) in detours {
        program.add_with_line(step, line);
    }
    program
}

fn rewritten<'env>(instruction: &Instruction<'env>, rewrite: &Rewrite) -> Option<Vec<Instruction<'env>>> {
    use Instruction::{Emit, EmitRaw, LoadConst};
    match instruction {
        LoadConst(value) => Some(vec![LoadConst(rewrite(value.as_str()?)?.into())]),
        EmitRaw(text) => Some(vec![LoadConst(rewrite(text)?.into()), Emit]),
        _ => None,
    }
}

fn checked<'env>(instruction: &Instruction<'env>) -> Option<Vec<Instruction<'env>>> {
    use Instruction::*;
    // The last field is a cache slot, and this value means none.
    let check = || ApplyFilter(CHECK, Some(1), !0);
    let converting = |filter| Some(vec![ApplyFilter(filter, Some(2), !0), UnpackList(2), instruction.clone(), check()]);
    let builds = matches!(instruction, BuildList(_) | BuildTuple(_) | BuildMap(_) | Mul | Rem | Slice);
    let calls =
        matches!(instruction, ApplyFilter(..) | PerformTest(..) | CallFunction(..) | CallMethod(..) | CallObject(_));
    let scans = matches!(instruction, Eq | Ne | Gt | Gte | Lt | Lte | In | CompareAndPreserve(_) | GetItem);
    match instruction {
        // The stack holds a value and then a namespace. The value is checked as it will be held: inside another.
        SetAttr(_) => Some(vec![check(), Swap, BuildList(Some(1)), check(), UnpackList(1), Swap, instruction.clone()]),
        Add => converting(ADDENDS),
        StringConcat => converting(STRINGS),
        _ => (builds || calls || scans).then(|| vec![instruction.clone(), check()]),
    }
}

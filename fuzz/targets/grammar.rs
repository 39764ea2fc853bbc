//! A grammar in GBNF, to a constraint and an answer under it.

#![no_main]

use libfuzzer_sys::fuzz_target;
use onecopy::{Constraint, LogitMask};
use onecopy_fuzz::{Dice, MODEL, accepted, sow};

const TOKENS: usize = 40;
const SEEDS: [&str; 3] = [
    "root ::= (\"- \" item)+ # a list\nitem ::= [^\\n]{1,9} \"\\x0A\"\n",
    "root ::= value\nvalue ::= \"[\" ( value (\",\" value)* )? \"]\" |\n  [0-9a-f\\u00e9]+ | .\n",
    "root ::= root \"+\" n{2,} | n? \"\"\nn ::= | \"\\U0001F600\"",
];

fuzz_target!(init: sow("grammar", SEEDS.map(Vec::from)), |bytes: &[u8]| { run(bytes); });

fn run(bytes: &[u8]) -> Option<()> {
    let mut constraint = accepted(Constraint::gbnf(&MODEL, str::from_utf8(bytes).ok()?))?;
    let (mut dice, mut written) = (Dice::new(bytes.len() as u64), Vec::new());
    while written.len() < TOKENS {
        let mut logits = vec![0.0; MODEL.vocabulary()];
        // A grammar may lead where no text goes on.
        accepted(constraint.apply(&written, &mut logits))?;
        let allowed = Vec::from_iter((0..).zip(logits).filter_map(|(token, logit)| (logit == 0.0).then_some(token)));
        written.push((!allowed.is_empty()).then(|| dice.any(&allowed))?);
    }
    Some(())
}

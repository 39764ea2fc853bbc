//! Grammars in llama.cpp's notation, with the texts that its guide to them allows and forbids.

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::Constraint;
use super::tests::{MODEL, allows};

#[test]
fn a_grammar_allows_its_language_and_no_more() {
    let cases: &[(&str, &[&str], &[&str])] = &[
        (r#"root ::= "yes" | "no""#, &["yes", "no"], &["", "ye", "yesno"]),
        // A greedy lexer would get these three wrong.
        (r#"root ::= [a-z]+ "s""#, &["cats", "ss"], &["s", "cat"]),
        (r#"root ::= ("a" | "ab") "bc""#, &["abc", "abbc"], &["ab"]),
        (r#"root ::= [0-9]* [0-4] [^0-9]?"#, &["94", "4", "44é"], &["49", ""]),
        ("root ::= (\"- \" item)+ # a list\r\nitem ::= [^\\n]+ \"\\n\"\r\n", &["- a\n- 空 b\n"], &["- \n", "- a"]),
        (
            r#"root ::= "ab"{2} "c"{1,} "d"{0,2} "e"{0} "f"{ 1 , 2 }"#,
            &["ababcf", "ababccddff"],
            &["abcf", "ababcdddf", "ababcef"],
        ),
        (
            r#"root ::= "\x41\u00e9\U0001F600\t\"\\\x01" [\[\]/-] ."#,
            &["Aé😀\t\"\\\u{1}]\n", "Aé😀\t\"\\\u{1}-é"],
            &["Aé😀"],
        ),
        (
            "root ::=\n  (\n \"a\" # one\n | \"b\"\n ) space |\n \"c\"\nspace ::= | \" \"",
            &["a", "b ", "c"],
            &["c ", " "],
        ),
        (r#"root ::= "a"* """#, &["", "aa"], &["b"]),
        (r#"root ::= "(" root ")" root | """#, &["", "(()())()"], &["(()", ")("]),
        (r#"root ::= root "+" [1-9] | [1-9]"#, &["1+2+3"], &["1+"]),
    ];
    for (grammar, good, bad) in cases {
        // The second has the same language, and recursion.
        let nested = format!("root ::= \"<\" root \">\" | inner\n{}", grammar.replace("root", "inner"));
        for grammar in [grammar, nested.as_str()] {
            let constraint = Constraint::gbnf(&MODEL, grammar).unwrap();
            good.iter().for_each(|text| assert!(allows(constraint.clone(), text), "{grammar} forbids {text:?}"));
            bad.iter().for_each(|text| assert!(!allows(constraint.clone(), text), "{grammar} allows {text:?}"));
        }
    }
}

type Language = BTreeSet<String>;

/// Only texts of up to four letters are kept.
fn concatenated(first: &Language, second: &Language) -> Language {
    let all = first.iter().flat_map(|start| second.iter().map(move |end| format!("{start}{end}")));
    all.filter(|text| text.len() <= 4).collect()
}

/// The languages are worked out by expanding the rules, with no parser.
#[test]
fn random_grammars_have_the_languages_that_their_rules_derive() {
    let of = |texts: &[&str]| Language::from_iter(texts.iter().map(|text| text.to_string()));
    let terminals = [("\"a\"", of(&["a"])), ("\"ab\"", of(&["ab"])), ("[ab]", of(&["a", "b"])), ("\"\"", of(&[""]))];
    let (names, operators) =
        (["root", "x", "y"], [("", 1..=1), ("", 1..=1), ("?", 0..=1), ("*", 0..=4), ("{2,3}", 2..=3)]);
    let texts = (0..4).fold(of(&[""]), |texts, _| concatenated(&texts, &of(&["", "a", "b"])));
    for seed in 0..100 {
        // A rule has two alternatives, each of items: a terminal or a rule, with an operator. The first has only terminals,
        // and for an odd seed the second names only later rules.
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let rules = [0, 1, 2].map(|rule| {
            [1, 3].map(|count| {
                let is_allowed = |item: usize| item < 4 || count > 1 && (seed % 2 == 0 || item - 4 > rule);
                let items = std::iter::repeat_with(|| (random.random_range(0..7), random.random_range(0..5)));
                Vec::<(usize, usize)>::from_iter(items.filter(|&(item, _)| is_allowed(item)).take(count))
            })
        });
        let mut languages =
            Vec::from_iter(terminals.iter().map(|(_, own)| own.clone()).chain([(); 3].map(|()| of(&[]))));
        for rule in (0..3).cycle().take(30) {
            let repeated = |&(item, operator): &(usize, usize)| -> Language {
                let power = |times| (0..times).fold(of(&[""]), |all, _| concatenated(&all, &languages[item]));
                operators[operator].1.clone().flat_map(power).collect()
            };
            let sequence =
                |items: &Vec<_>| items.iter().map(repeated).fold(of(&[""]), |all, next| concatenated(&all, &next));
            languages[4 + rule] = rules[rule].iter().flat_map(sequence).collect();
        }

        let spell = |&(item, operator): &(usize, usize)| {
            format!("{}{} ", terminals.get(item).map_or_else(|| names[item - 4], |own| own.0), operators[operator].0)
        };
        let sides = rules.map(|rule| rule.map(|items| String::from_iter(items.iter().map(spell))).join("| "));
        let grammar = String::from_iter(names.iter().zip(sides).map(|(name, side)| format!("{name} ::= {side}\n")));
        let constraint = Constraint::gbnf(&MODEL, &grammar).unwrap_or_else(|error| panic!("{grammar}{error}"));
        let allowed = Language::from_iter(texts.iter().filter(|text| allows(constraint.clone(), text)).cloned());
        assert_eq!(allowed, languages[4], "{grammar}");
    }
}

#[test]
fn a_faulty_or_huge_grammar_is_refused_with_its_cause() {
    let deep = format!("root ::= {}\"a\"{}", "(".repeat(101), ")".repeat(101));
    let (many, long) = (format!("root ::= {}", "\"a\"? ".repeat(10_000)), "#".repeat((1 << 20) + 1));
    for (grammar, cause) in [
        ("", "no rule that is named root"),
        ("root ::= item", "uses the rule item"),
        ("\nroot = \"a\"", "line 2 should have ::="),
        ("root ::= \"a", "ends inside a string"),
        ("root ::= (\"a\"", "should have )"),
        ("root ::= \"a\"\n| \"b\"", "line 2 should have a rule's name"),
        (r#"root ::= "\d""#, r"unknown escape \d"),
        (r#"root ::= "\ud800""#, "4 hexadecimal digits"),
        ("root ::= []", "no characters"),
        ("root ::= <think>", "names a token"),
        ("root ::= \"a\"{2,1}", "at least 2 times"),
        ("root ::= \"a\"{99999999999}", "more than 10000 times"),
        (&deep, "100 deep"),
        (&many, "10000 rules"),
        (&long, "1 MiB"),
    ] {
        let error = Constraint::gbnf(&MODEL, grammar).unwrap_err().to_string();
        assert!(error.contains(cause), "{grammar:.40}: {error}");
    }
}

#[test]
fn long_chains_and_doublings_of_rules_end_in_a_constraint_or_an_error() {
    let rules = |count: usize, body: &str, last: &str| -> String {
        let each = (0..count).map(|rule| format!("n{rule} ::= {}\n", body.replace('N', &format!("n{}", rule + 1))));
        format!("root ::= n0\n{}n{count} ::= {last}", each.collect::<String>())
    };
    for last in ["\"b\"", "\"b\" | \"c\" root"] {
        assert!(allows(Constraint::gbnf(&MODEL, &rules(9990, "N", last)).unwrap(), "b"));
        for (count, body) in [(9990, "\"a\" N"), (60, "N N"), (60, "N | N \"a\""), (20, "N{1,9999}")] {
            if let Ok(constraint) = Constraint::gbnf(&MODEL, &rules(count, body, last)) {
                assert!(!allows(constraint, "x"));
            }
        }
    }
}

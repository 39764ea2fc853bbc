//! The templates stay close to plain WGSL, with indices and names worked out in Rust.

use onecopy_shaders::sources;

#[test]
fn directives_nest_at_most_three_deep() {
    for source in sources() {
        let mut depth = 0;
        for line in source.lines().map(str::trim) {
            depth += i32::from(["#for ", "#if ", "#macro "].iter().any(|opener| line.starts_with(opener)));
            depth -= i32::from(line.starts_with("#end"));
            assert!(depth <= 3, "make a macro of the loop around `{line}`, or flatten it with `pairs`");
        }
    }
}

#[test]
fn jinja_does_no_arithmetic_and_formats_no_names() {
    for line in sources().into_iter().flat_map(str::lines).map(str::trim) {
        let between = |open, close| line.split(open).skip(1).filter_map(move |rest| Some(rest.split_once(close)?.0));
        for jinja in between("{{", "}}").chain(between("{%", "%}")).chain(line.strip_prefix('#')) {
            let unquoted: String = jinja.split('"').step_by(2).collect();
            let computes = unquoted.contains(['+', '-', '*', '/', '%']) || unquoted.contains("format(");
            assert!(!computes, "work this out in Rust: {line}");
        }
    }
}

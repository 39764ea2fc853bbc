//! Rewrites a template's source into what minijinja reads.

/// Jinja2 reads every kind of line end as `\n`. A `generation` block, which marks the assistant's text for training,
/// renders as its body in a scope of its own.
pub fn rewrite(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rewrite_tag = |tag: &str| match tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim()) {
        Some("generation" | "endgeneration") => tag.replacen("generation", "with", 1),
        _ => tag.to_owned(),
    };
    source.split_inclusive("{%").map(rewrite_tag).collect()
}

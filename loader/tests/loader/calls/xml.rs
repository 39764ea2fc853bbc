//! Calls whose arguments are in tags, where the end of a value can be in doubt.

use super::*;

#[test]
fn glms_values_are_typed_by_the_schema_and_may_hold_its_tags() {
    let asked = Asked::answering("glm", &tools());
    let pair = |key, value| format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>");
    let city = "\n</tool_call> </arg_value> {<arg_key>\n";
    let pairs = [pair("city", city), pair("unit", "7"), pair("days", "7"), pair("at", "[1.5, null]")];
    let weather = call("weather", json!({"city": city, "unit": "7", "days": 7, "at": [1.5, null]}));
    // GLM-4.5 has line ends between its tags, and the last closer may be left out.
    for written in [format!("weather{}</tool_call>", pairs.concat()), format!("weather\n{}\n", pairs.join("\n"))] {
        let written = format!("So.<tool_call>now</tool_call><tool_call>{written}<|observation|>");
        asked.check(&written, "So.", &[now(), weather.clone()]);
    }
    for written in [
        "Use <tool_call> tags.".to_owned(),
        "<tool_call>erase</tool_call>".into(),
        "<tool_call>weather<arg_key>city</arg_key>Oslo</arg_value></tool_call>".into(),
        format!("<tool_call>weather{}<arg_key>days</arg_key><arg_value>1", pair("city", "Oslo")),
    ] {
        asked.check(&written, &written, &[]);
    }
    asked.check("A <tool_call>tag<tool_call>now</tool_call>", "A <tool_call>tag", &[now()]);
}

#[test]
fn an_xml_value_whose_end_is_in_doubt_makes_no_call() {
    let asked = Asked::answering("qwen35", &tools());
    let (open, close) = ("<tool_call>\n<function=weather>\n<parameter=city>\n", "</function>\n</tool_call>");
    let second = format!("{open}Rome\n</parameter>\n{close}");
    for rest in [
        "</function>\nDone.\n</tool_call>".to_owned(),
        format!("</param>\n{close}"),
        format!("</parameter\n{close}"),
        format!("</city>\n<days>2</days>\n{close}"),
        format!("<parameter=city>\nRome\n{close}"),
        second.clone(),
        format!("</tool_call>\n{second}"),
        format!("</function>\n{second}"),
        format!("</parameter>\n{second}"),
        second.replace("</parameter>", "</parameter>\n<parameter=days>\n2\n</parameter>"),
        FORMS[0].1.to_owned(),
    ] {
        let text = format!("{open}Oslo\n{rest}");
        asked.check(&format!("{text}</s>"), &text, &[]);
    }
}

#[test]
fn a_string_keeps_what_it_says() {
    for (name, written, city) in [
        ("qwen3", "\"a\nb\t'c'\"", "a\nb\t'c'"),
        ("qwen3", r#"'it\'s "}"\n'"#, "it's \"}\"\n"),
        ("qwen3", r#""C:\Users\d""#, r"C:\Users\d"),
        ("qwen3", r#""\ud83d\ude00\\""#, "😀\\"),
        ("gemma4", r#""a, b: }\"""#, "a, b: }\""),
        ("gemma4", r#"<|"|>it's: "a\n<|"|>"#, r#"it's: "a\n"#),
    ] {
        let (_, form) = FORMS.iter().find(|form| form.0 == name).unwrap();
        let written = form.replace(if name == "gemma4" { r#"<|"|>Oslo<|"|>"# } else { "\"Oslo\"" }, written);
        Asked::answering(name, &tools()).check(&written, "", &[call("weather", json!({"city": city}))]);
    }
}

#[test]
fn a_tag_in_an_xml_value_is_markup_only_where_a_parameter_is_left_open() {
    let parameters = json!({"properties": {"a": {"type": "string"}, "b": {"type": "string"}}});
    let asked = Asked::answering("qwen35", &[json!({"function": {"name": "f", "parameters": parameters}})]);
    let example =
        "<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n1\n</parameter>\n</function>\n".repeat(2) + "So.";
    for (values, arguments) in [
        ("x\n<parameter=b>\ny".to_owned(), json!({"a": "x", "b": "y"})),
        ("x\n<parameter=c>\ny".to_owned(), json!({"a": "x\n<parameter=c>\ny"})),
        ("<parameter=b>\n</parameter>\n<parameter=b>\ny".to_owned(), json!({"a": "<parameter=b>", "b": "y"})),
        ("x\n</a>\n<parameter=b>\ny".to_owned(), json!({"a": "x", "b": "y"})),
        ("<a>x</a>\n<parameter=b>\ny</b>".to_owned(), json!({"a": "<a>x</a>", "b": "y</b>"})),
        (example.clone(), json!({"a": example})),
    ] {
        let written =
            format!("<tool_call>\n<function=f>\n<parameter=a>\n{values}\n</parameter>\n</function>\n</tool_call>");
        asked.check(&written, "", &[call("f", arguments)]);
    }
}

#[test]
fn xml_values_take_their_types_from_the_schema() {
    let cases = [
        (json!({"type": "string"}), "7", json!("7")),
        (json!({"type": "string"}), " null\n", json!(" null\n")),
        (json!({"type": "integer"}), " 7 ", json!(7)),
        (json!({"type": "integer"}), "seven", json!("seven")),
        (json!({"type": "boolean"}), "true", json!(true)),
        (json!({"type": "object"}), "{\"a\": [1]}", json!({"a": [1]})),
        (json!({"type": ["string", "null"]}), "7", json!("7")),
        (json!({"type": "string", "nullable": true}), "None", json!(null)),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), "null", json!(null)),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), "true", json!("true")),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"$ref": "#/$defs/zip"}), "8001", json!("8001")),
        (json!({"anyOf": [{"$ref": "#/properties/a"}, {"$ref": "#/properties/a"}]}), "7", json!(7)),
        (json!({}), "[1]", json!([1])),
        (json!({}), "['a']", json!("['a']")),
        (json!({"type": "array"}), "['a', True]", json!(["a", true])),
    ];
    for (schema, text, value) in cases {
        let parameters = json!({"properties": {"a": schema}, "$defs": {"zip": {"type": "string"}}});
        let asked = Asked::answering("qwen35", &[json!({"function": {"name": "f", "parameters": parameters}})]);
        let written = format!("<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>");
        asked.check(&written, "", &[call("f", json!({"a": value}))]);
    }
}

//! Ollama's Modelfiles, read and written.
//!
//! A line has an instruction and its value. A value that opens with `"` or `"""` runs until a line ends with the same, and
//! has no escapes.

use std::path::{Path, PathBuf};

use onecopy_loader::gguf::Gguf;
use onecopy_loader::{Message, Role};
use serde_json::Value;

use super::{Recipe, model_of, uploads};
use crate::disk::children;
use crate::environment::Environment;
use crate::error::Error;
use crate::model::{LocalModel, Preset, family};
use crate::progress::Observer;
use crate::source::resolve_name;

const QUOTES: [&str; 2] = ["\"\"\"", "\""];
const INSTRUCTIONS: &str = "FROM, PARAMETER, TEMPLATE, SYSTEM, MESSAGE, LICENSE, DRAFT, RENDERER, PARSER and REQUIRES";

/// What a Modelfile says.
#[derive(Debug, Default, PartialEq)]
pub struct Modelfile {
    /// Each `FROM`: a model's name, or the path of a file or a folder.
    sources: Vec<String>,
    /// The rest. The path of its drafter is as it was written.
    recipe: Recipe,
}

impl Modelfile {
    /// An error names its line.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (text, mut file) = (text.replace("\r\n", "\n").replace('\r', "\n"), Self::default());
        let mut rest = text.trim_start();
        while !rest.is_empty() {
            let at = text.len() - rest.len();
            let on_line = |cause| Error::Invalid(format!("line {}: {cause}", 1 + text[..at].matches('\n').count()));
            file.take_instruction(&mut rest).map_err(on_line)?;
            rest = rest.trim_start();
        }
        if file.sources.is_empty() { Err(Error::Invalid("it has no FROM line".into())) } else { Ok(file) }
    }

    fn take_instruction(&mut self, rest: &mut &str) -> Result<(), String> {
        if rest.starts_with('#') {
            *rest = rest.split_once('\n').unwrap_or_default().1;
            return Ok(());
        }
        let (instruction, recipe) = (take_word(rest).to_ascii_uppercase(), &mut self.recipe);
        match instruction.as_str() {
            "FROM" => self.sources.push(take_value(rest)?),
            "TEMPLATE" => recipe.template = Some(take_value(rest)?),
            "SYSTEM" => recipe.system = Some(take_value(rest)?),
            "LICENSE" => recipe.licenses.push(take_value(rest)?),
            "DRAFT" => recipe.drafter = Some(take_value(rest)?.into()),
            "RENDERER" => recipe.has_renderer = !take_value(rest)?.is_empty(),
            // A reply's form is learnt from the template, and a version of Ollama says nothing of ours.
            "PARSER" | "REQUIRES" => drop(take_value(rest)?),
            "PARAMETER" => {
                let name = take_word(rest).to_ascii_lowercase();
                match (parameter_value(&name, &take_value(rest)?), recipe.parameters.get_mut(&name)) {
                    (Value::Array(more), Some(Value::Array(earlier))) => earlier.extend(more),
                    (value, _) => drop(recipe.parameters.insert(name, value)),
                }
            }
            "MESSAGE" => {
                let (name, roles) = (take_word(rest), [Role::System, Role::User, Role::Assistant]);
                let role = roles.into_iter().find(|role| role.name().eq_ignore_ascii_case(name));
                let role = role.ok_or("the role of a MESSAGE is system, user or assistant")?;
                recipe.messages.get_or_insert_default().push(Message::new(role, take_value(rest)?));
            }
            "ADAPTER" => return Err("LoRA adapters are not supported; merge it into the weights".into()),
            other => return Err(format!("{:?} is no instruction; there are {INSTRUCTIONS}", format!("{other:.40}"))),
        }
        Ok(())
    }

    /// The model that it starts from, downloaded if need be, and what it changes. Paths start at its `folder`.
    pub fn resolve(
        self,
        environment: &Environment,
        folder: &Path,
        observer: Observer,
    ) -> Result<(LocalModel, Recipe), Error> {
        let whole = |path: &Path| match (path.strip_prefix("~"), environment.home()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => folder.join(path),
        };
        let recipe = Recipe { drafter: self.recipe.drafter.as_deref().map(whole), ..self.recipe };
        let paths = Vec::from_iter(self.sources.iter().map(|source| whole(source.as_ref())));
        let is_projector =
            |path: &Path| path.is_file() && Gguf::read_header(path).is_ok_and(|header| family(&header) == Some("clip"));
        let (projectors, others): (Vec<_>, Vec<_>) =
            paths.iter().zip(&self.sources).partition(|(path, _)| is_projector(path));
        let base = match (&others[..], &projectors[..]) {
            _ if paths.len() == 1 && paths[0].is_file() => LocalModel::at(&paths[0]),
            ([(only, name)], [] | [_]) if !only.is_file() && files_at(only).is_empty() => {
                match resolve_name(environment, name, observer)? {
                    Some(model) => projectors.iter().fold(model, |model, (path, _)| model.with_projector(path)),
                    None if only.is_dir() => return Err(uploads::not_gguf()),
                    None => return Err(Error::NotFound(format!("no such file: {only:?}"))),
                }
            }
            _ => model_of(paths.iter().flat_map(|path| files_at(path).into_iter().chain(alone(path))).collect())?,
        };
        Ok((base, recipe))
    }

    /// A Modelfile that makes the model `name` again. What no quotes could hold is left to come from its `FROM`.
    pub fn describe(name: &str, preset: &Preset) -> String {
        let parameters = preset.parameter_lists().map(|(name, values)| {
            let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            Vec::from_iter(values.iter().map(|value| (format!("PARAMETER {name}"), text(value))))
        });
        let single = |instruction: &str, text: &Option<String>| {
            Vec::from_iter(text.clone().map(|text| (instruction.into(), text)))
        };
        let messages =
            preset.messages.iter().map(|turn| (format!("MESSAGE {}", turn.role.name()), turn.content.clone()));
        let texts = [single("TEMPLATE", &preset.template), single("SYSTEM", &preset.system)];
        // The lines of one group replace the base's together.
        let groups = texts.into_iter().chain(parameters).chain([messages.collect()]).map(|group| {
            let lines = group.iter().map(|(instruction, text)| Some(format!("{instruction} {}\n", quoted(text)?)));
            let lines: Option<String> = lines.collect();
            lines.unwrap_or_else(|| format!("# {} comes with FROM, since no quotes can hold it.\n", group[0].0))
        });
        format!("FROM {name}\n{}", groups.collect::<String>())
    }
}

/// A `PARAMETER`'s value as Ollama stores it. Text that should be a number stays text, and is refused when it is set.
pub fn parameter_value(name: &str, text: &str) -> Value {
    let number = || text.parse::<i128>().ok().and_then(serde_json::Number::from_i128);
    let number = number().or_else(|| serde_json::Number::from_f64(text.parse().ok()?));
    match name {
        "stop" => vec![text].into(),
        _ => number.map(Value::Number).or(text.parse().ok().map(Value::Bool)).unwrap_or_else(|| text.into()),
    }
}

/// The weights in a folder, with their names.
fn files_at(folder: &Path) -> Vec<(String, PathBuf)> {
    let is_weights = |name: &str| [".gguf", ".safetensors"].iter().any(|end| name.to_lowercase().ends_with(end));
    children(folder).unwrap_or_default().into_iter().filter(|(name, _)| is_weights(name)).collect()
}

fn alone(path: &Path) -> Option<(String, PathBuf)> {
    (!path.is_dir()).then(|| (path.to_string_lossy().into_owned(), path.to_owned()))
}

fn take_word<'a>(rest: &mut &'a str) -> &'a str {
    let (word, after) = rest.split_at(rest.find(char::is_whitespace).unwrap_or(rest.len()));
    *rest = after.trim_start_matches(|letter: char| letter.is_whitespace() && letter != '\n');
    word
}

fn take_value(rest: &mut &str) -> Result<String, String> {
    let Some(quotes) = QUOTES.into_iter().find(|quotes| rest.starts_with(quotes)) else {
        let line;
        (line, *rest) = rest.split_once('\n').unwrap_or((rest, ""));
        return if line.is_empty() { Err("a value is missing".into()) } else { Ok(line.trim_end().to_owned()) };
    };
    let (inside, mut start) = (&rest[quotes.len()..], 0);
    for line in inside.split_inclusive('\n') {
        if let Some(last) = line.trim_end().strip_suffix(quotes) {
            *rest = &inside[start + line.len()..];
            return Ok(inside[..start + last.len()].to_owned());
        }
        start += line.len();
    }
    Err(format!("no line ends with the {quotes} that would close its value"))
}

/// `text` in the plainest form that reads back the same.
fn quoted(text: &str) -> Option<String> {
    let forms = ["", QUOTES[0], QUOTES[1]].map(|quotes| format!("{quotes}{text}{quotes}"));
    forms
        .into_iter()
        .find(|form| !text.contains('\r') && take_value(&mut form.trim_start()).is_ok_and(|read| read == text))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `ollama create` 0.24.0 sends these values for this file.
    #[test]
    fn every_instruction_is_read_however_lines_end() {
        let text = "# A comment\n\nfrom ./a b.gguf \nPARAMETER stop \"<|end|>\"\nparameter stop AI: # you\n\
                    \tPARAMETER temperature .5\nPARAMETER num_ctx 4096\nPARAMETER use_mmap false\n\
                    TEMPLATE \"{{ .Prompt }}\n>\"\nSYSTEM \"\"\"\nSay \"hi\"\n# now\n\"\"\"  \n\
                    MESSAGE user Is it \"so\"?\nMESSAGE assistant \"\"\"yes\"\"\"\nLICENSE MIT\nREQUIRES 0.14.0";
        let parameters =
            json!({ "stop": ["<|end|>", "AI: # you"], "temperature": 0.5, "num_ctx": 4096, "use_mmap": false });
        let recipe = Recipe {
            template: Some("{{ .Prompt }}\n>".into()),
            system: Some("\nSay \"hi\"\n# now\n".into()),
            parameters: parameters.as_object().unwrap().clone(),
            messages: Some(vec![Message::user("Is it \"so\"?"), Message::new(Role::Assistant, "yes")]),
            licenses: vec!["MIT".into()],
            ..Recipe::default()
        };
        let expected = Modelfile { sources: vec!["./a b.gguf".into()], recipe };
        for line_end in ["\n", "\r\n", "\r"] {
            assert_eq!(Modelfile::parse(&text.replace('\n', line_end)).unwrap(), expected);
        }
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        for (text, cause) in [
            ("SYSTEM a", "no FROM line"),
            ("FROM a\n\nSYSTEM \"\"\"b\nc", "line 3: no line ends with the \"\"\""),
            ("FROM a\nSYSTEM b\nand more", "line 3: \"AND\" is no instruction"),
            ("FROM a\nPARAMETER temperature\nSYSTEM b", "line 2: a value is missing"),
            ("FROM a\nMESSAGE tool b", "line 2: the role"),
            ("FROM a\nADAPTER b", "line 2: LoRA"),
        ] {
            let error = Modelfile::parse(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }

    #[test]
    fn a_written_value_reads_back_and_adds_no_instruction() {
        for (text, is_written) in
            [(" a ", true), ("\"a\"", true), ("a\n\nb\"", true), ("a\"\"\"", true), ("a\"\"\"\nFROM b", false)]
        {
            let preset = Preset { system: Some(text.into()), ..Preset::default() };
            let read = Modelfile::parse(&Modelfile::describe("a", &preset)).unwrap();
            assert_eq!((read.sources, read.recipe.system), (vec!["a".into()], is_written.then(|| text.into())));
        }
    }
}

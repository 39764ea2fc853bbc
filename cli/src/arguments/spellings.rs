//! llama.cpp's flags that mean something here. A command's own flag of the same spelling comes first.

use clap::Command;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Meaning {
    /// Our flag of this name.
    Flag(&'static str),
    /// The same, with escapes such as `\n` in its value.
    Text(&'static str),
    Model,
    Repository,
    FileOfRepository,
    Prompt,
    /// The type of the keys or of the values, which are stored alike here.
    CacheType,
    /// The tokens in one step. llama.cpp's `-b` only bounds that.
    MicroBatch,
    NoEscapes,
    /// What is always done. It may be followed by a word for on, or by one of these values.
    Always(&'static [&'static str]),
    /// What is never done, so it must be followed by a word for off.
    Never,
    /// A number that cannot be set here, so it must be -1, for the default.
    Fixed,
}

use Meaning::*;

const SPELLINGS: &[(&[&str], Meaning)] = &[
    (&["-m", "--model"], Model),
    (&["-hf", "-hfr", "--hf-repo"], Repository),
    (&["-hff", "--hf-file"], FileOfRepository),
    (&["-p", "--prompt"], Prompt),
    (&["-sys", "--system-prompt"], Text("system")),
    (&["-r", "--reverse-prompt"], Text("stop")),
    (&["--no-escape"], NoEscapes),
    (&["--predict"], Flag("n-predict")),
    (&["-cnv", "-i", "--interactive"], Flag("conversation")),
    (&["-no-cnv", "--no-conversation"], Flag("raw")),
    (&["-st"], Flag("single-turn")),
    (&["-j", "--json-schema"], Flag("format")),
    (&["--chat-template-file"], Flag("chat-template")),
    (&["-a"], Flag("alias")),
    (&["-np"], Flag("parallel")),
    (&["--models-max"], Flag("max-loaded-models")),
    (&["--n-depth"], Flag("depth")),
    (&["-dev"], Flag("device")),
    (&["--ctx-size"], Flag("ctx")),
    (&["--batch-size"], Flag("batch")),
    (&["-ub", "--ubatch-size"], MicroBatch),
    (&["-ctk", "--cache-type-k", "-ctv", "--cache-type-v"], CacheType),
    (&["-ngl", "--ngl", "--n-gpu-layers"], Flag("gpu-layers")),
    (&["-cmoe"], Flag("cpu-moe")),
    (&["-ncmoe"], Flag("n-cpu-moe")),
    (&["-md", "--model-draft", "--spec-draft-model", "-hfd", "--hf-repo-draft"], Flag("draft")),
    (&["-mm"], Flag("mmproj")),
    (&["--no-mmproj-auto"], Flag("no-mmproj")),
    (&["-fa", "--flash-attn", "-fit", "--fit", "-co", "--color"], Always(&["auto"])),
    (&["-sm", "--split-mode"], Always(&["layer"])),
    (&["--reasoning-format"], Always(&["auto", "deepseek"])),
    (&["--jinja", "--no-mmap", "--metrics", "--no-context-shift", "--no-display-prompt", "--progress"], Always(&[])),
    (&["-e", "--escape", "-cb", "--cont-batching", "-kvu", "--kv-unified", "-kvo", "--kv-offload"], Always(&[])),
    (
        &[
            "--cache-prompt",
            "--embedding",
            "--embeddings",
            "--rerank",
            "--reranking",
            "--no-webui",
            "--no-ui",
            "--mmproj-offload",
        ],
        Always(&[]),
    ),
    (&["-mmp", "--mmap", "-nkvo", "--no-kv-offload", "--no-mmproj-offload"], Never),
    (&["--image-min-tokens"], Fixed),
];

/// Whether it loads or plans one.
fn places_a_model(command: &Command) -> bool {
    command.get_arguments().any(|flag| flag.get_id() == "gpu_layers")
}

/// What a flag of llama.cpp's means to this `command`, if anything.
pub fn meaning(spelling: &str, command: &Command) -> Option<Meaning> {
    let (_, meaning) = *SPELLINGS.iter().find(|(spellings, _)| spellings.contains(&spelling))?;
    let has = |names: &[&str]| command.get_positionals().any(|own| names.iter().any(|name| own.get_id() == name));
    let applies = match meaning {
        Flag(name) | Text(name) => own_flag(&format!("--{name}"), command).is_some(),
        Model | Repository | FileOfRepository => has(&["model", "models"]),
        Prompt | NoEscapes => has(&["prompt"]),
        _ => places_a_model(command),
    };
    (applies && own_flag(spelling, command).is_none()).then_some(meaning)
}

pub fn own_flag<'a>(spelling: &str, command: &'a Command) -> Option<&'a clap::Arg> {
    command.get_arguments().find(|flag| match spelling.strip_prefix("--") {
        Some(long) => {
            flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default()).any(|own| own == long)
        }
        None => flag.get_short().is_some_and(|short| spelling == format!("-{short}")),
    })
}

/// Has a command's `--help` end with the spellings that it takes.
pub fn with_spellings_in_help(command: Command) -> Command {
    if !places_a_model(&command) {
        return command;
    }
    let row = |(spellings, sense): &(&[&str], Meaning)| {
        let spellings = Vec::from_iter(spellings.iter().copied().filter(|each| meaning(each, &command).is_some()));
        let sense = match sense {
            Flag(name) | Text(name) => &format!("--{name}"),
            Model | Repository => "MODEL",
            FileOfRepository => "MODEL's file",
            Prompt => "PROMPT",
            CacheType => "--cache-type",
            MicroBatch => "--batch",
            NoEscapes => r"\n and \t stay as typed in -p, -sys and -r",
            Always([]) => "Accepted, since it is always so",
            Always(values) => &format!("Accepted alone, or with on or {}", values.join(" or ")),
            Never => "Accepted with 0 or off",
            Fixed => "Accepted with -1",
        };
        (!spellings.is_empty()).then(|| format!("\n  {}: {sense}", spellings.join(", ")))
    };
    let help = format!("llama.cpp's spellings:{}", SPELLINGS.iter().filter_map(row).collect::<String>());
    command.after_long_help(help)
}

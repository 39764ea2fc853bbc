//! The scripts that `completions` prints.

use std::process::{Command, Stdio};

fn completions(shell: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_onecopy"));
    command.args(["completions", shell]);
    command
}

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_shell_gets_a_script_of_its_own() {
    for (shell, registration) in [
        ("bash", "complete -F _onecopy"),
        ("elvish", "edit:completion:arg-completer[onecopy]"),
        ("fish", "complete -c onecopy"),
        ("PowerShell", "Register-ArgumentCompleter -Native -CommandName 'onecopy'"),
        ("zsh", "#compdef onecopy"),
    ] {
        let script = printed(&mut completions(shell));
        assert!([registration, "perplexity", "gpu-layers"].iter().all(|words| script.contains(words)), "{shell}");
    }
    assert_eq!(completions("csh").output().unwrap().status.code(), Some(2));
}

#[test]
#[cfg(target_os = "linux")]
fn bash_completes_commands_flags_and_values() {
    // Calls the function as bash does when Tab is pressed after the arguments.
    const PRESS_TAB: &str = r#"
        eval "$("$0" completions bash)"
        COMP_WORDS=(onecopy "$@") COMP_CWORD=$#
        _onecopy onecopy "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [
        ("doc", "doctor"),
        ("run --chat-t", "--chat-template"),
        ("bench --shape 1", "1b 14b"),
        ("completions z", "zsh"),
    ] {
        let mut bash = Command::new("bash");
        bash.args(["-c", PRESS_TAB, env!("CARGO_BIN_EXE_onecopy")]).args(typed.split(' '));
        assert_eq!(printed(&mut bash).trim(), offered);
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(printed(completions("zsh").stdout(Stdio::from(writer))), "");
}

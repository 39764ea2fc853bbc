//! Images on the command line. The model's weights are random, so its answers tell what it was shown.

use onecopy_testkit::home::Home;
use onecopy_testkit::seeing;

use crate::support::{AtHome, ends_with_status, fails, json, stdout, succeeds, text};

pub const SIGN: &[u8] = include_bytes!("sign.png");
/// One black pixel.
const DOT: &[u8] = b"GIF87a\x01\0\x01\0\x80\0\0\0\0\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";

/// `tiny` came with its projector, and `plain.gguf` has none.
fn home() -> Home {
    let (home, model, projector) = (Home::with(&[]), seeing::model().bytes(), seeing::projector(256).bytes());
    home.create("tiny/latest", &[("model", &model), ("projector", &projector)]);
    home.create("odd/latest", &[("model", &model), ("projector", &seeing::projector(64).bytes())]);
    home.create("plain/latest", &[("model", &model)]);
    let odd = seeing::projector(64).bytes();
    for (name, bytes) in [
        ("plain.gguf", &model[..]),
        ("eyes.gguf", &projector),
        ("odd.gguf", &odd),
        ("my sign.png", SIGN),
        ("dot.gif", DOT),
    ] {
        home.write(name, bytes);
    }
    home
}

#[test]
fn an_image_is_named_by_a_flag_or_in_the_prompt() {
    let home = home();
    let answer = |args: &[&str]| stdout(home.onecopy(&["run", "--temp", "0", "-n", "12"]).args(args));
    let expected = answer(&["tiny", "a", "--image", "my sign.png", "--image", "dot.gif"]);
    for same in [
        &["tiny", "a", "--image", "my sign.png,dot.gif"][..],
        &["tiny", r"a ./my\ sign.png", "~/dot.gif"],
        &["tiny", "./dot.gif a", "--image", "my sign.png"],
        &["tiny", "[user]<__media__><__media__>a>", "--raw", "--image", "my sign.png,dot.gif"],
        &[
            "plain.gguf",
            "-mm",
            "eyes.gguf",
            "--image-max-tokens",
            "-1",
            "--image-min-tokens",
            "-1",
            "'./my sign.png' a ./dot.gif",
        ],
    ] {
        assert_eq!(answer(same), expected, "{same:?}");
    }
    assert_ne!(answer(&["tiny", "a", "--image", "dot.gif,my sign.png"]), expected);

    let said = |model: &str, args: &[&str], input: &str| {
        let output = succeeds(home.onecopy(&["run", model, "-n", "1", "--verbose"]).args(args).write_stdin(input));
        text(&output.stderr).to_owned()
    };
    assert!(said("tiny", &["./dot.gif"], "").contains("16 encoded from images"));
    assert!(!said("tiny", &[], "./dot.gif").contains("encoded"));
    assert!(said("tiny", &["./dots.gif"], "").contains("there is no file \"./dots.gif\""));
    assert!(said("plain.gguf", &["./dot.gif"], "").contains("cannot look at images"));
    assert!(said("tiny", &["dot.gif"], "").contains("write ./dot.gif"));
    assert!(!said("odd", &["a"], "").contains("projector"));
}

#[test]
fn an_image_that_cannot_be_shown_is_an_error() {
    let home = home();
    home.write("cut.png", &SIGN[..SIGN.len() - 100]);
    for (args, words) in [
        (&["tiny", "--image", "absent.png"][..], "absent.png"),
        (&["tiny", "--image", "plain.gguf"], "must be PNG, JPEG, WebP or GIF"),
        (&["tiny", "--image", "cut.png"], "damaged"),
        (&["plain.gguf", "--image", "dot.gif"], "no projector came with it"),
        (&["odd", "--image", "dot.gif"], "for a model of width 64"),
        (&["tiny", "--image", "dot.gif", "--ctx", "16"], "the context holds 16"),
    ] {
        fails(home.onecopy(&["run"]).args(args).arg("a"), &[words]);
    }
    for command in [&["run", "plain.gguf", "a"][..], &["serve", "plain.gguf", "--port", "0"]] {
        ends_with_status(2, home.onecopy(command).args(["--mmproj", "odd.gguf"]), &["for a model of width 64"]);
    }
    ends_with_status(2, &mut home.onecopy(&["serve", "--port", "0", "--mmproj", "eyes.gguf"]), &["needs one model"]);
}

#[test]
fn reports_say_that_a_model_sees() {
    let home = home();
    for (command, words) in [
        ("plan", "an image has up to 16 tokens"),
        ("show", "completion\n  vision"),
        ("inspect", "It can look at images"),
        ("list", "llama+vision"),
    ] {
        let says = |model| stdout(&mut home.onecopy(&[command, model])).contains(words);
        assert!(says("tiny") && !says("plain.gguf"), "{command}");
    }
    assert!(json(&mut home.onecopy(&["plan", "tiny", "--no-mmproj"]))["tower"].is_null());
}

#[test]
fn a_stored_model_is_given_a_projector_by_a_second_from() {
    let home = home();
    for (projector, suits) in [("eyes.gguf", true), ("odd.gguf", false)] {
        home.write("Modelfile", format!("FROM plain\nFROM ./{projector}"));
        let said = succeeds(&mut home.onecopy(&["create", "new"])).stderr;
        assert_eq!(text(&said).contains("for a model of width 64"), !suits);
        assert_eq!(json(&mut home.onecopy(&["inspect", "new"]))["vision"], suits);
    }
}

//! A Modelfile, to its instructions. And any text, as a system message, to a Modelfile that can be read again.

#![no_main]

use libfuzzer_sys::fuzz_target;
use onecopy_fuzz::{accepted, sow};
use onecopy_store::created::Modelfile;
use onecopy_store::model::Preset;

const SEED: &str = "# é\nFROM a\r\nPARAMETER stop \"<|end|>\"\nPARAMETER top_k 1e3\nTEMPLATE \"\"\"{{ .Prompt }}\n\"\"\"\n\
                    MESSAGE user \"a\nb\"\nSYSTEM b\nLICENSE c\nDRAFT d\nRENDERER e\nPARSER f\nREQUIRES 0.1\nADAPTER g";

fuzz_target!(init: sow("modelfile", [SEED.into()]), |text: &str| {
    accepted(Modelfile::parse(text));
    let preset = Preset { system: Some(text.to_owned()), ..Preset::default() };
    Modelfile::parse(&Modelfile::describe("a", &preset)).expect("what is written can be read");
});

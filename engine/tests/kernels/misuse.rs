//! Every misuse is a typed error, which reaches no error handler and spoils no encoder.

use std::fmt::Debug;
use std::sync::mpsc;

use onecopy::kernels::{Attention, AttentionOptions, Kernels, Matmul, RmsNorm, Rope, Weights};
use onecopy::wgpu::{BufferSlice, BufferUsages, CommandEncoder, DeviceLostReason, PollType};
use onecopy::{Error, Format, Gguf, Header, MatmulStyle, Result};
use onecopy_loader::gguf::{Metadata, Writer};

use crate::app::{App, Call};
use crate::exact::{self, Matrix, noise};

/// `variant` is the error's name, and `words` are in its message.
#[track_caller]
fn refused(result: Result<impl Debug>, variant: &str, words: &str) {
    let error = result.unwrap_err();
    assert!(format!("{error:?}").starts_with(variant) && error.to_string().contains(words), "{error:?}");
}

/// One of each, all of which read 96 numbers a token.
struct Each {
    matmul: Matmul,
    norm: RmsNorm,
    attention: Attention,
}

impl Each {
    const OUTPUT_WIDTHS: [u64; 3] = [5, 96, 32];

    fn new(kernels: &mut Kernels) -> Self {
        Self {
            matmul: kernels.matmul(&[Matrix::random(Format::F32, 5, 96).weights()]).unwrap(),
            norm: kernels.rms_norm(&Matrix::random(Format::F32, 1, 96).weights(), 1e-5).unwrap(),
            attention: kernels.attention(&AttentionOptions::new(1, 32, 1000)).unwrap(),
        }
    }

    fn record(&mut self, which: usize, to: &mut CommandEncoder, [x, y]: [BufferSlice; 2], tokens: usize) -> Result<()> {
        match which {
            0 => self.matmul.record(to, x, y, tokens),
            1 => self.norm.record(to, x, y, tokens),
            _ => self.attention.record(to, x, y, tokens),
        }
    }
}

#[test]
fn bad_buffers_are_refused_and_the_encoder_still_works() {
    let (app, other) = (App::new(), App::new());
    let mut each = Each::new(&mut app.kernels());
    let values = noise(1, 600 * 96);
    let untouched = Call::new(&app, &values, vec![0.0; values.len()]);
    let (x, y) = (untouched.input(), untouched.output());
    let (vertices, foreign) = (app.buffer(&values, BufferUsages::VERTEX), other.buffer(&values, BufferUsages::STORAGE));
    let destroyed = app.buffer(&values, BufferUsages::STORAGE);
    destroyed.destroy();

    let mut encoder = app.encoder();
    for (which, output_width) in Each::OUTPUT_WIDTHS.into_iter().enumerate() {
        for (slices, tokens, words) in [
            ([x, y], 601, "the input has 230400 bytes"),
            ([x.slice(..3 * 96 * 4 - 4), y], 3, "the input has 1148 bytes"),
            ([x.slice(..0), y], 1, "the input has 0 bytes"),
            // Its first batch would fit.
            ([x, y.slice(..600 * output_width * 4 - 4)], 600, "too few for 600 tokens"),
            ([x.slice(16..), y], 1, "the input starts at byte 4112"),
            ([x, y.slice(128..)], 1, "the output starts at byte 4224"),
            ([vertices.slice(..), y], 1, "the input lacks STORAGE"),
            ([x, vertices.slice(..)], 1, "the output lacks STORAGE"),
            ([y.slice(..1024), y.slice(1024..)], 1, "in one buffer"),
            ([destroyed.slice(..), y], 1, "destroyed"),
            ([x, destroyed.slice(..)], 20, "destroyed"),
            ([foreign.slice(..), y], 1, "cannot be bound"),
            ([x, foreign.slice(..)], 20, "cannot be bound"),
        ] {
            refused(each.record(which, &mut encoder, slices, tokens), "InvalidBuffer", words);
        }
        refused(each.record(which, &mut encoder, [x, y], 0), "InvalidShape", "no tokens");
        let huge = if which == 2 { "ContextFull" } else { "InvalidBuffer" };
        refused(each.record(which, &mut encoder, [x, y], usize::MAX), huge, &usize::MAX.to_string());
        // wgpu 30 does not say whose an encoder is.
        if cfg!(not(feature = "wgpu-30")) {
            let mut others = other.encoder();
            refused(each.record(which, &mut others, [x, y], 1), "ForeignEncoder", "another device");
            other.submit(others);
        }
    }
    assert_eq!(each.attention.position(), 0);

    let call =
        Call::new(&app, &values[..96], exact::rms_norm(&Matrix::random(Format::F32, 1, 96), 1e-5, &values[..96]));
    each.norm.record(&mut encoder, call.input(), call.output(), 1).unwrap();
    app.submit(encoder);
    call.check(&app, crate::F32);
    assert!(untouched.is_unwritten(&app));
}

#[test]
fn a_full_cache_takes_no_more_until_it_is_rewound() {
    let app = App::new();
    let mut attention = app.kernels().attention(&AttentionOptions::new(1, 32, 5)).unwrap();
    let (call, mut encoder) = (Call::new(&app, &noise(1, 5 * 96), vec![0.0; 5 * 32]), app.encoder());
    let mut record =
        |attention: &mut Attention, tokens| attention.record(&mut encoder, call.input(), call.output(), tokens);
    record(&mut attention, 3).unwrap();
    assert!(matches!(record(&mut attention, 3), Err(Error::ContextFull { needed: 6, context: 5, .. })));
    record(&mut attention, 2).unwrap();
    attention.rewind(100);
    assert!(matches!(record(&mut attention, 1), Err(Error::ContextFull { needed: 6, context: 5, .. })));
    attention.rewind(4);
    record(&mut attention, 1).unwrap();
}

#[test]
fn a_lost_device_is_an_error_everywhere() {
    let (app, (tell, told)) = (App::new(), mpsc::channel());
    app.device.set_device_lost_callback(move |reason, _| tell.send(reason).unwrap());
    let mut kernels = app.kernels();
    let mut each = Each::new(&mut kernels);
    let (call, mut encoder) = (Call::new(&app, &noise(1, 96), vec![0.0; 96]), app.encoder());
    app.device.destroy();
    for which in 0..3 {
        refused(each.record(which, &mut encoder, [call.input(), call.output()], 1), "DeviceLost", "lost");
    }
    let row = Matrix::random(Format::F32, 1, 32);
    refused(kernels.matmul(&[row.weights()]), "DeviceLost", "lost");
    refused(kernels.rms_norm(&row.weights(), 1e-5), "DeviceLost", "lost");
    refused(kernels.attention(&AttentionOptions::new(1, 32, 5)), "DeviceLost", "lost");
    refused(app.try_kernels(), "DeviceLost", "lost");
    app.device.poll(PollType::wait_indefinitely()).unwrap();
    assert_eq!(told.try_recv(), Ok(DeviceLostReason::Destroyed), "the app's own callback still stands");
}

#[test]
fn bad_weights_are_refused() {
    let bytes = [0; 288];
    for (format, rows, columns, words) in [
        (Format::Q4_K, 0, 256, "from 1 to"),
        (Format::Q4_K, 2, 0, "from 1 to"),
        (Format::Q4_K, usize::MAX, 256, "from 1 to"),
        (Format::F32, 1, usize::MAX - 31, "from 1 to"),
        (Format::Q4_K, 4, 128, "multiple of 256"),
        (Format::F32, 2, 36, "multiple of 32"),
        (Format::Q4_K, 1, 256, "144 bytes, not 288"),
        (Format::Q4_K, 3, 256, "432 bytes, not 288"),
        (Format::F32, 1 << 22, 1 << 22, ""),
    ] {
        refused(Weights::from_bytes(format, rows, columns, &bytes), "InvalidShape", words);
    }

    let mut header = Vec::new();
    let listed = [("stack", vec![32, 2, 2], Format::F32), ("odd", vec![33], Format::F32)];
    Writer::new(&mut header, &Metadata::default(), listed).unwrap();
    let file = Gguf::generated(Header::parse(&header).unwrap(), |_, _, _| ());
    refused(Weights::from_gguf(&file, "absent"), "NoSuchTensor", "absent");
    refused(Weights::from_gguf(&file, "stack"), "InvalidShape", "no matrix");
    refused(Weights::from_gguf(&file, "odd"), "InvalidShape", "multiple of 32");
}

#[test]
fn bad_kernels_are_refused() {
    let app = App::new();
    let mut kernels = app.kernels();
    refused(kernels.set_matmul_style(MatmulStyle::Cooperative), "InvalidOption", "no cooperative matrices");

    let shapes = [(1, 32), (4, 32), (4, 64), (1, (1 << 19) + 32)];
    let matrices = shapes.map(|(rows, columns)| Matrix::random(Format::Q4_0, rows, columns));
    let [row, four, longer, huge] = matrices.each_ref().map(Matrix::weights);
    refused(kernels.matmul(&[]), "InvalidShape", "not 0");
    refused(kernels.matmul(&vec![four.clone(); 9]), "InvalidShape", "not 9");
    refused(kernels.matmul(&[four.clone(), longer]), "InvalidShape", "same columns");
    refused(kernels.matmul(&[row.clone(), four.clone()]), "InvalidShape", "multiples of 4");
    refused(kernels.rms_norm(&four, 1e-5), "InvalidShape", "one row");
    refused(kernels.rms_norm(&huge, 1e-5), "InvalidShape", "524288");
    refused(kernels.matmul(&[huge]), "InvalidShape", "524288");

    let mut attention = |change: &dyn Fn(&mut AttentionOptions)| {
        let mut options = AttentionOptions::new(4, 64, 16);
        change(&mut options);
        kernels.attention(&options)
    };
    for size in [0, 3, usize::MAX - 31] {
        refused(attention(&|options| options.kv_heads = size), "InvalidShape", "cannot share");
        refused(attention(&|options| options.head_size = size), "InvalidShape", "head_size");
        refused(attention(&|options| options.rope = Some(Rope::adjacent(size, 1e4))), "InvalidShape", "dimensions");
    }
    for size in [0, usize::MAX] {
        refused(attention(&|options| options.heads = size), "InvalidShape", "heads must");
        refused(attention(&|options| options.context = size), "InvalidShape", "context");
    }
    refused(attention(&|options| options.rope = Some(Rope::half_split(72, 1e4))), "InvalidShape", "to 64");
    refused(attention(&|options| options.context = 1 << 22), "InvalidOption", "shorter context");
    let bad = [0.0, -1.0, f32::NAN, f32::INFINITY];
    for number in bad {
        refused(attention(&|options| options.scale = Some(number)), "InvalidOption", "scale");
        refused(attention(&|options| options.rope = Some(Rope::adjacent(8, number))), "InvalidOption", "base");
    }
    bad.into_iter().for_each(|epsilon| refused(kernels.rms_norm(&row, epsilon), "InvalidOption", "epsilon"));
}

// Apps make kernels on one thread and record them on another.
const _: () = {
    const fn shared<T: Send + Sync>() {}
    shared::<(Kernels, Each, Weights<'_>)>();
};

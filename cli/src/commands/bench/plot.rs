//! `--plot`: speed against depth, and each kernel against the GPU's ceilings, as one SVG picture.

use std::path::PathBuf;

use anyhow::Result;
use onecopy::diagnostics::KernelTime;
use onecopy::frontend::{Phase, Test};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::report::{Report, Setup, Timing};
use super::text::{curves, title};
use crate::table::one_line;

const WIDTH: i32 = 1100;
const MARGIN: i32 = 24;
const HEADING: i32 = 76;
const CHARTS: i32 = 340;
const LINE: i32 = 20;
/// Where the kernels' bars begin, and the length of the longest.
const BARS: (i32, f64) = (540, 520.0);
/// Okabe and Ito's colours, which people with any kind of colour vision can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const GREY: RGBColor = RGBColor(96, 96, 96);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
/// A curve's name, and its speed at each depth.
type Curve = (String, Vec<(usize, f64)>);

/// A wrong path is better known before the timings.
pub fn parse_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    match path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
        false => Err("its name must end in .svg"),
        true if !path.with_file_name(".").is_dir() => Err("its folder does not exist"),
        true => Ok(path),
    }
}

/// `results` has the reports of each load.
pub fn draw(results: &[Vec<Report>]) -> Result<String> {
    let (varying, first) = (Setup::varying(results.iter().map(|reports| &reports[0].setup)), &results[0][0]);
    let mut charts: [(&str, Vec<Curve>); 2] = [("Prefill", Vec::new()), ("Decode", Vec::new())];
    for reports in results {
        for (test, points) in curves(reports) {
            charts[usize::from(is_decode(test))].1.push((title(test, &reports[0].setup, &varying), points));
        }
    }
    let charts = Vec::from_iter(charts.into_iter().filter(|(_, curves)| !curves.is_empty()));
    let legend = LINE * charts.iter().map(|(_, curves)| curves.len() as i32).max().unwrap_or(0);
    let deepest = results.iter().flatten().map(|report| report.depth).max().unwrap_or(0);
    let reports = results.iter().flatten().filter(|report| report.depth == deepest);
    let profiles = Vec::from_iter(reports.flat_map(|report| report.profiles().map(move |each| (report, each))));
    let profile_height = |kernels: &[KernelTime]| LINE * (kernels.len() as i32 + 4);
    let mut top = HEADING + CHARTS + legend + MARGIN;
    let height = top + profiles.iter().map(|(_, (_, kernels))| profile_height(kernels)).sum::<i32>();

    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (WIDTH as u32, height as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    let shared = [(0, first.setup.model.clone()), (1, first.loaded.placement())].into_iter();
    let shared = Vec::from_iter(shared.filter(|(place, _)| !varying.contains(place)).map(|(_, text)| text));
    write(
        &page,
        &[&[format!("onecopy {}", first.provenance.version)], &shared[..]].concat().join("  ·  "),
        (MARGIN, 28),
        20,
        BLACK,
    )?;
    write(&page, &first.provenance.command, (MARGIN, 54), 14, GREY)?;
    let width = (WIDTH - MARGIN) / charts.len() as i32;
    for (index, (phase, curves)) in (0..).zip(&charts) {
        draw_curves(&page.clone().shrink((index * width, HEADING), (width, CHARTS + legend)), phase, curves)?;
    }
    for (report, (timing, kernels)) in profiles {
        let area = page.clone().shrink((0, top), (WIDTH, profile_height(kernels)));
        draw_kernels(&area, report, timing, kernels, &varying)?;
        top += profile_height(kernels);
    }
    page.present()?;
    drop(page);
    Ok(svg)
}

fn draw_curves(area: &Area<'_>, phase: &str, curves: &[Curve]) -> Result<()> {
    let points = || curves.iter().flat_map(|(_, points)| points);
    let (deepest, best) =
        (points().map(|point| point.0).max().unwrap_or(0), points().map(|point| point.1).fold(0.0, f64::max));
    let (above, below) = area.split_vertically(CHARTS);
    let mut builder = ChartBuilder::on(&above);
    builder
        .caption(phase, ("sans-serif", 18))
        .margin(8)
        .margin_right(MARGIN)
        .x_label_area_size(44)
        .y_label_area_size(76);
    let mut chart = builder.build_cartesian_2d(0..deepest.max(1), 0.0..best * 1.1)?;
    let mut mesh = chart.configure_mesh();
    mesh.x_desc("Tokens already in the context").y_desc("Tokens a second").label_style(("sans-serif", 14));
    mesh.x_labels(6).y_labels(6).light_line_style(TRANSPARENT).bold_line_style(BLACK.mix(0.1)).draw()?;
    for (index, ((name, points), colour)) in (0..).zip(curves.iter().zip(COLOURS.into_iter().cycle())) {
        chart.draw_series(LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2)).point_size(4))?;
        let middle = LINE * index + LINE / 2;
        below.draw(&Circle::new((90, middle), 5, colour.filled()))?;
        write(&below, name, (102, middle), 14, BLACK)?;
    }
    Ok(())
}

/// Decoding one sequence is bound by memory, and prefill by arithmetic.
fn draw_kernels(
    area: &Area<'_>,
    report: &Report,
    timing: &Timing,
    kernels: &[KernelTime],
    varying: &[usize],
) -> Result<()> {
    let (ceilings, total) = (report.loaded.ceilings, kernels.iter().map(|kernel| kernel.seconds).sum::<f64>());
    let (unit, work, ceiling, limit): (_, fn(&KernelTime) -> u64, _, _) = match is_decode(timing.test) {
        true => ("GB/s", |kernel| kernel.bytes, ceilings.map(|each| each.read_bytes_per_second / 1e9), "read"),
        false => ("GFLOP/s", |kernel| kernel.flops, ceilings.map(|each| each.flops / 1e9), "f32"),
    };
    let rate =
        |kernel: &KernelTime| if kernel.seconds > 0.0 { work(kernel) as f64 / kernel.seconds / 1e9 } else { 0.0 };
    let (left, longest) = BARS;
    let best = kernels.iter().map(rate).chain(ceiling).fold(f64::MIN_POSITIVE, f64::max);
    let (end_of, middle) =
        (|rate: f64| left + (rate / best * longest) as i32, |line: usize| LINE * line as i32 + LINE / 2);
    write(area, &format!("Kernels in {}", title(timing.test, &report.setup, varying)), (MARGIN, middle(0)), 18, BLACK)?;
    write(area, "Time", (MARGIN, middle(1) + 4), 14, GREY)?;
    if let Some(ceiling) = ceiling {
        let ends = [middle(2) - LINE / 2, middle(kernels.len() + 1) + LINE / 2].map(|height| (end_of(ceiling), height));
        area.draw(&PathElement::new(ends, COLOURS[1].stroke_width(2)))?;
        let end = (end_of(ceiling).max(left + 100), middle(1));
        write_leftwards(area, &format!("Measured {limit} ceiling: {ceiling:.1} {unit}"), end, COLOURS[1])?;
    }
    for (line, kernel) in (2..).zip(kernels) {
        write(
            area,
            &format!("{:.1}%", 100.0 * kernel.seconds / total.max(f64::MIN_POSITIVE)),
            (MARGIN, middle(line)),
            14,
            GREY,
        )?;
        write(area, &kernel.kernel, (MARGIN + 52, middle(line)), 14, BLACK)?;
        if rate(kernel) > 0.0 {
            let corners = [(left, middle(line) - 7), (end_of(rate(kernel)), middle(line) + 7)];
            area.draw(&Rectangle::new(corners, COLOURS[0].filled()))?;
            write_leftwards(area, &format!("{:.1} {unit}", rate(kernel)), (left - 8, middle(line)), BLACK)?;
        }
    }
    Ok(())
}

fn is_decode(test: Test) -> bool {
    matches!(test.phase, Phase::Decode { .. })
}

/// `start` is the middle of the text's left edge.
fn write(area: &Area<'_>, text: &str, start: (i32, i32), size: u32, colour: RGBColor) -> Result<()> {
    let style = ("sans-serif", size).into_font().color(&colour).pos(Pos::new(HPos::Left, VPos::Center));
    Ok(area.draw_text(&one_line(text), &style, start)?)
}

/// `end` is the middle of the text's right edge.
fn write_leftwards(area: &Area<'_>, text: &str, end: (i32, i32), colour: RGBColor) -> Result<()> {
    Ok(area.draw_text(
        text,
        &("sans-serif", 14).into_font().color(&colour).pos(Pos::new(HPos::Right, VPos::Center)),
        end,
    )?)
}

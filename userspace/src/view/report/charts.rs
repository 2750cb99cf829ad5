//! The report's charts, as SVG. Their colours suit both a light page and a dark one. The style sheet
//! sets the colour of their text.

use anyhow::Result;
use cgmeter_diagnose::{PARTS, State, TimelinePart, WAIT_BOUNDS_NS};
use cgmeter_model::{Period, TimeAxis};
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::view::figures::duration;
use crate::view::times;

/// The colours are in the order of [`State::all`]. All but the last are from Okabe and Ito's palette,
/// which colour-blind readers can tell apart.
pub const STATE_COLOURS: [RGBColor; State::COUNT] = [
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0xf0, 0xe4, 0x42),
    RGBColor(0x77, 0x66, 0x55),
];

const HEAT: RGBColor = RGBColor(0x7b, 0x4f, 0xe0);
const GREY: RGBColor = RGBColor(0x88, 0x88, 0x88);

const WIDTH_PX: u32 = 900;
const TIMELINE_HEIGHT_PX: u32 = 170;
const HEAT_MAP_HEIGHT_PX: u32 = 150;

/// The timeline's axis reaches at least this many threads, so that an idle workload has one too.
const LEAST_AXIS_THREADS: f64 = 0.01;

/// The axis is this much taller than the highest point, which would otherwise touch the edge.
const HEADROOM: f64 = 1.05;

/// A state that is lower than the chart by this factor would be under a pixel, and is not drawn.
const MOST_HEIGHT_RATIO: f64 = 500.0;

/// How many shades the heat map has. The legend in `report.html` has as many.
const SHADES: f32 = 5.0;

/// The share of a heat map's row that is coloured. The rest parts it from the next row.
const ROW_FILL: f64 = 0.94;

/// More steps than this along the axis of time would crowd its labels.
const MOST_TIME_STEPS: f64 = 8.0;

/// Any other label stays this many parts away from one that has a whole date.
const DATE_LABEL_PARTS: f64 = 18.0;

const MINUTE_S: i64 = 60;
const SIX_HOURS_S: i64 = 21_600;
const WEEK_S: i64 = 604_800;

/// The round steps that can lie between two labels of time.
const STEPS_S: [i64; 17] =
    [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 43_200, 86_400, 172_800, WEEK_S];

/// Neighbouring parts that have the same value, and so can be drawn as one shape.
struct Run {
    /// The position of the first part, and the position after the last.
    start: f64,
    end: f64,
    value: f64,
}

type Parts = [Option<TimelinePart>; PARTS];
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

pub fn css(RGBColor(red, green, blue): RGBColor) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// Stacks the states on top of each other. The height is a number of threads.
pub fn timeline(parts: &Parts, axis: &TimeAxis) -> Result<String> {
    let height_of_first = |states: usize| {
        parts.map(|part| {
            part.map_or(0.0, |part| f64::from(part.seconds[..states].iter().sum::<f32>()))
        })
    };
    let highest = height_of_first(State::COUNT).into_iter().fold(LEAST_AXIS_THREADS, f64::max);
    let least_visible = highest / MOST_HEIGHT_RATIO;
    draw(TIMELINE_HEIGHT_PX, HEADROOM * highest, parts, axis, |_, chart| {
        let to_four_decimals = |threads: &f64| format!("{}", (threads * 1e4).round() / 1e4);
        chart
            .configure_mesh()
            .disable_x_mesh()
            .disable_x_axis()
            .y_labels(4)
            .y_max_light_lines(0)
            .y_label_formatter(&to_four_decimals)
            .bold_line_style(GREY.mix(0.25))
            .axis_style(GREY)
            .label_style(font())
            .y_desc("threads")
            .draw()?;
        // Each state is filled all the way down to the axis, so the top one must be drawn first.
        for (state, colour) in STATE_COLOURS.iter().enumerate().rev() {
            if !parts.iter().flatten().any(|part| f64::from(part.seconds[state]) > least_visible) {
                continue;
            }
            let mut outline = vec![(0.0, 0.0)];
            for Run { start, end, value } in runs(&height_of_first(state + 1)) {
                outline.extend([(start, value), (end, value)]);
            }
            outline.push((PARTS as f64, 0.0));
            chart.draw_series([Polygon::new(outline, colour)])?;
        }
        Ok(())
    })
}

/// Draws one row for each length of wait, shaded by how many such waits there were in a second.
pub fn heat_map(parts: &Parts, axis: &TimeAxis) -> Result<String> {
    let rows = WAIT_BOUNDS_NS.len() + 1;
    draw(HEAT_MAP_HEIGHT_PX, rows as f64, parts, axis, |area, chart| {
        for row in 0..rows {
            let bottom = row as f64;
            let shades = parts.map(|part| part.map_or(0.0, |part| shade(part.waits[row])));
            let cells = runs(&shades).into_iter().filter(|run| run.value > 0.0).map(|run| {
                let colour = HEAT.mix(run.value / f64::from(SHADES));
                Rectangle::new([(run.start, bottom), (run.end, bottom + ROW_FILL)], colour.filled())
            });
            chart.draw_series(cells)?;
            let label = match WAIT_BOUNDS_NS.get(row) {
                Some(ns) => format!("≤ {}", duration(*ns).replace(".00", "").replace(".0", "")),
                None => "longer".to_owned(),
            };
            let (x, y) = chart.backend_coord(&(0.0, bottom + 0.5));
            area.draw_text(&label, &font().pos(Pos::new(HPos::Right, VPos::Center)), (x - 6, y))?;
        }
        Ok(())
    })
}

/// Shade 0 is for no waits, and shade 1 for under one a second. Each further shade stands for ten
/// times as many.
fn shade(waits_per_s: f32) -> f64 {
    if waits_per_s > 0.0 {
        f64::from((waits_per_s.log10().floor() + 2.0).clamp(1.0, SHADES))
    } else {
        0.0
    }
}

/// Sets up the axis of time, and greys out the parts that have no data.
fn draw(
    height_px: u32,
    top: f64,
    parts: &Parts,
    axis: &TimeAxis,
    draw_series: impl FnOnce(&Area<'_>, &mut Chart<'_, '_>) -> Result<()>,
) -> Result<String> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (WIDTH_PX, height_px)).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin_top(8).margin_right(36).margin_bottom(22).y_label_area_size(64);
        let mut chart = builder.build_cartesian_2d(0.0..PARTS as f64, 0.0..top)?;
        draw_series(&area, &mut chart)?;
        let is_gap = parts.map(|part| f64::from(part.is_none()));
        let gaps = runs(&is_gap).into_iter().filter(|run| run.value != 0.0);
        chart.draw_series(gaps.map(|gap| {
            Rectangle::new([(gap.start, 0.0), (gap.end, top)], GREY.mix(0.35).filled())
        }))?;
        chart.draw_series([PathElement::new([(0.0, 0.0), (PARTS as f64, 0.0)], GREY)])?;
        for (position, label) in time_labels(axis) {
            let (x, y) = chart.backend_coord(&(position, 0.0));
            area.draw(&PathElement::new([(x, y), (x, y + 4)], GREY))?;
            area.draw_text(&label, &font().pos(Pos::new(HPos::Center, VPos::Top)), (x, y + 8))?;
        }
        area.present()?;
    }
    Ok(svg)
}

/// The labels of time, each with its position among the parts. If the axis is cut, each section starts
/// with its date.
fn time_labels(axis: &TimeAxis) -> Vec<(f64, String)> {
    let position = |unix_ns| PARTS as f64 * axis.offset_ns(unix_ns) as f64 / axis.ns() as f64;
    let is_clear_of = |dates: &[(f64, String)], position: f64| {
        dates.iter().all(|(taken, _)| (taken - position).abs() >= DATE_LABEL_PARTS)
    };
    let mut dates = Vec::new();
    if axis.sections().len() > 1 {
        for Period { start_unix_ns, .. } in axis.sections() {
            if is_clear_of(&dates, position(*start_unix_ns)) {
                let date = times::local(*start_unix_ns).strftime("%F %H:%M").to_string();
                dates.push((position(*start_unix_ns), date));
            }
        }
    }
    let step_s = time_step_s(axis.ns() as f64 / 1e9);
    let round = axis.sections().iter().flat_map(|section| round_times(*section, step_s));
    let mut labels = Vec::from_iter(round.map(|(unix_ns, label)| (position(unix_ns), label)));
    labels.retain(|(position, _)| is_clear_of(&dates, *position));
    [dates, labels].concat()
}

/// The times in `period` that are round in the local zone, each with its label.
fn round_times(period: Period, step_s: i64) -> impl Iterator<Item = (u64, String)> {
    let start_s = period.start_unix_ns as f64 / 1e9;
    let length_s = period.ns() as f64 / 1e9;
    let format = match step_s {
        ..MINUTE_S => "%T",
        MINUTE_S..SIX_HOURS_S => "%H:%M",
        _ => "%b %-d %H:%M",
    };
    let whole_start_s = start_s.ceil() as i64;
    let zone_offset_s = i64::from(times::local(period.start_unix_ns).offset().seconds());
    let until_round_s = (-(whole_start_s + zone_offset_s)).rem_euclid(step_s);
    let first_s = whole_start_s + until_round_s;
    let last_s = (start_s + length_s) as i64;
    (first_s..=last_s).step_by(step_s as usize).map(move |unix_s| {
        let unix_ns = unix_s.cast_unsigned() * 1_000_000_000;
        (unix_ns, times::local(unix_ns).strftime(format).to_string())
    })
}

/// The shortest round step that does not crowd the labels. A very long period steps by whole weeks.
fn time_step_s(length_s: f64) -> i64 {
    let fits = |step_s: &i64| length_s / *step_s as f64 <= MOST_TIME_STEPS;
    let weeks = (length_s / MOST_TIME_STEPS / WEEK_S as f64).ceil() as i64;
    STEPS_S.into_iter().find(fits).unwrap_or(WEEK_S * weeks)
}

fn runs(values: &[f64; PARTS]) -> Vec<Run> {
    let mut runs = Vec::new();
    let mut start = 0.0;
    for equal_values in values.chunk_by(f64::eq) {
        let end = start + equal_values.len() as f64;
        runs.push(Run { start, end, value: equal_values[0] });
        start = end;
    }
    runs
}

fn font() -> TextStyle<'static> {
    ("sans-serif", 15).into_font().color(&BLACK)
}

//! The report's charts, as SVG. Their colours suit a light page and a dark one, and the style sheet sets that of their text.

use anyhow::Result;
use cgmeter_diagnose::{PARTS, State, TimelinePart, WAIT_BOUNDS_NS};
use cgmeter_model::Period;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::view::figures::duration;
use crate::view::times;

/// In the order of [`State::all`]. All but the last are Okabe and Ito's, which the colour-blind can tell apart.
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

const WIDTH: u32 = 900;

/// The steps between two labels of time, in seconds.
const STEPS_S: [i64; 17] = [
    1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 43_200, 86_400, 172_800, 604_800,
];

type Parts = [Option<TimelinePart>; PARTS];
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

pub fn css(RGBColor(red, green, blue): RGBColor) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// The states on top of each other, in threads.
pub fn timeline(parts: &Parts, period: Period) -> Result<String> {
    let height = |part: &Option<TimelinePart>, states: usize| {
        part.map_or(0.0, |it| f64::from(it.seconds[..states].iter().sum::<f32>()))
    };
    let most = parts.iter().map(|part| height(part, State::COUNT)).fold(0.01, f64::max);
    draw(170, 1.05 * most, parts, period, |_, chart| {
        let label = |threads: &f64| format!("{}", (threads * 1e4).round() / 1e4);
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh()
            .disable_x_axis()
            .y_labels(4)
            .y_max_light_lines(0)
            .y_label_formatter(&label);
        mesh.bold_line_style(GREY.mix(0.25))
            .axis_style(GREY)
            .label_style(font())
            .y_desc("threads")
            .draw()?;
        // Each is drawn from the axis, over those that lie above it.
        for (state, colour) in STATE_COLOURS.iter().enumerate().rev() {
            if parts.iter().flatten().any(|part| f64::from(part.seconds[state]) > most / 500.0) {
                let heights = parts.map(|part| height(&part, state + 1));
                let steps =
                    runs(&heights).flat_map(|(from, to, height)| [(from, height), (to, height)]);
                let outline = [(0.0, 0.0)].into_iter().chain(steps).chain([(PARTS as f64, 0.0)]);
                chart.draw_series([Polygon::new(Vec::from_iter(outline), colour)])?;
            }
        }
        Ok(())
    })
}

/// One row for each length of wait. Each shade stands for ten times as many waits a second as the one before.
pub fn heat_map(parts: &Parts, period: Period) -> Result<String> {
    let rows = WAIT_BOUNDS_NS.len() + 1;
    draw(150, rows as f64, parts, period, |area, chart| {
        for row in 0..rows {
            let shade = |rate: f32| {
                if rate > 0.0 { (rate.log10().floor() + 2.0).clamp(1.0, 5.0) } else { 0.0 }
            };
            let shades = parts.map(|part| f64::from(part.map_or(0.0, |it| shade(it.waits[row]))));
            let cells =
                runs(&shades).filter(|(_, _, shade)| *shade > 0.0).map(|(from, to, shade)| {
                    Rectangle::new(
                        [(from, row as f64), (to, row as f64 + 0.94)],
                        HEAT.mix(shade / 5.0).filled(),
                    )
                });
            chart.draw_series(cells)?;
            let label = match WAIT_BOUNDS_NS.get(row) {
                Some(ns) => format!("≤ {}", duration(*ns).replace(".00", "").replace(".0", "")),
                None => "longer".to_owned(),
            };
            let (x, y) = chart.backend_coord(&(0.0, row as f64 + 0.5));
            area.draw_text(&label, &font().pos(Pos::new(HPos::Right, VPos::Center)), (x - 6, y))?;
        }
        Ok(())
    })
}

/// Sets up the axis of time, and greys out the parts that have no data.
fn draw(
    height: u32,
    top: f64,
    parts: &Parts,
    period: Period,
    series: impl FnOnce(&Area<'_>, &mut Chart<'_, '_>) -> Result<()>,
) -> Result<String> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin_top(8).margin_right(36).margin_bottom(22).y_label_area_size(64);
        let mut chart = builder.build_cartesian_2d(0.0..PARTS as f64, 0.0..top)?;
        series(&area, &mut chart)?;
        let unknown = parts.map(|part| f64::from(part.is_none()));
        let unknown = runs(&unknown).filter(|(_, _, is_unknown)| *is_unknown != 0.0);
        chart.draw_series(unknown.map(|(from, to, _)| {
            Rectangle::new([(from, 0.0), (to, top)], GREY.mix(0.35).filled())
        }))?;
        chart.draw_series([PathElement::new([(0.0, 0.0), (PARTS as f64, 0.0)], GREY)])?;
        for (part, label) in time_labels(period) {
            let (x, y) = chart.backend_coord(&(part, 0.0));
            area.draw(&PathElement::new([(x, y), (x, y + 4)], GREY))?;
            area.draw_text(&label, &font().pos(Pos::new(HPos::Center, VPos::Top)), (x, y + 8))?;
        }
        area.present()?;
    }
    Ok(svg)
}

/// Round times in the local zone, each with its place among the parts.
fn time_labels(period: Period) -> impl Iterator<Item = (f64, String)> {
    let (start_s, length_s) = (period.start_unix_ns as f64 / 1e9, period.ns() as f64 / 1e9);
    let weeks = (length_s / 8.0 / 604_800.0).ceil() as i64;
    let step_s =
        STEPS_S.into_iter().find(|step| length_s / *step as f64 <= 8.0).unwrap_or(604_800 * weeks);
    let format = match step_s {
        ..60 => "%T",
        60..21_600 => "%H:%M",
        _ => "%b %-d %H:%M",
    };
    let local_s =
        start_s.ceil() as i64 + i64::from(times::local(period.start_unix_ns).offset().seconds());
    let first_s = start_s.ceil() as i64 + (-local_s).rem_euclid(step_s);
    let seconds = (first_s..=(start_s + length_s) as i64).step_by(step_s as usize);
    seconds.map(move |unix_s| {
        let label =
            times::local(unix_s.cast_unsigned() * 1_000_000_000).strftime(format).to_string();
        (PARTS as f64 * (unix_s as f64 - start_s) / length_s, label)
    })
}

/// Each run of equal values, with its first part and the one after its last.
fn runs(values: &[f64; PARTS]) -> impl Iterator<Item = (f64, f64, f64)> {
    values.chunk_by(|a, b| a == b).scan(0.0, |end, run| {
        *end += run.len() as f64;
        Some((*end - run.len() as f64, *end, run[0]))
    })
}

fn font() -> TextStyle<'static> {
    ("sans-serif", 15).into_font().color(&BLACK)
}

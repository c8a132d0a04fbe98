//! The rows as an SVG picture: a panel for each suite, with each case's speed-up.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::Mode;
use super::report::Row;

const WIDTH: u32 = 900;
const TITLE_HEIGHT: u32 = 40;
/// What a panel takes for its caption and axis, and for each case.
const PANEL_HEIGHT: u32 = 110;
const CASE_HEIGHT: u32 = 16;
const FONT: &str = "sans-serif";
/// What follows the first word of a label.
const SEPARATORS: [char; 2] = [' ', ','];
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

/// `rows` are in the order of their suites.
pub fn draw(rows: &[Row], title: &str) -> Result<String> {
    let suites = Vec::from_iter(rows.chunk_by(|a, b| a.suite == b.suite));
    let height =
        |rows: &[Row]| PANEL_HEIGHT + CASE_HEIGHT * distinct(rows.iter().map(label)).len() as u32;
    let size = (
        WIDTH,
        TITLE_HEIGHT + suites.iter().copied().map(height).sum::<u32>(),
    );
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let mut rest = page.titled(title, (FONT, 20))?;
        for rows in suites {
            let area;
            (area, rest) = rest.split_vertically(height(rows));
            panel(&area, rows)?;
        }
        page.present()?;
    }
    Ok(svg)
}

fn label(row: &Row) -> String {
    match row.suite {
        super::Suite::Buckets => format!("{}, {}", row.case, row.baseline),
        _ => row.case.clone(),
    }
}

fn distinct<T: PartialEq>(values: impl Iterator<Item = T>) -> Vec<T> {
    values.fold(Vec::new(), |mut seen, value| {
        if !seen.contains(&value) {
            seen.push(value);
        }
        seen
    })
}

fn panel(area: &DrawingArea<SVGBackend, Shift>, rows: &[Row]) -> Result<()> {
    let mut labels = distinct(rows.iter().map(label));
    // Sizes that only some numbers of ranks have go among the others of their collective.
    let names = distinct(rows.iter().map(|row| row.case.split(SEPARATORS).next()));
    labels.sort_by_key(|label| {
        let mut words = label.split(SEPARATORS);
        let (name, bytes) = (
            words.next(),
            words.next().and_then(|bytes| bytes.parse::<usize>().ok()),
        );
        (names.iter().position(|&other| other == name), bytes)
    });
    labels.reverse();
    let place = |row: &Row| {
        let line = labels.iter().position(|other| *other == label(row));
        (
            row.speedup().log2(),
            line.expect("every row has its label") as i32,
        )
    };
    let (least, most) = rows
        .iter()
        .map(|row| place(row).0)
        .fold((0.0, 0.0), |(least, most), x| (x.min(least), x.max(most)));
    let (margin, lines) = (0.05 + (most - least) / 20.0, labels.len() as i32);
    // The legend stands in the room on the right.
    let mut chart = ChartBuilder::on(area)
        .caption(rows[0].suite.name(), (FONT, 18))
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(230)
        .build_cartesian_2d(least - margin..most + 7.0 * margin, -1..lines)?;
    chart
        .configure_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.08))
        .x_desc("The baseline's time over ours")
        .x_label_formatter(&|x| format!("{:.2}x", x.exp2()))
        .y_labels(labels.len() + 2)
        .y_label_formatter(&|&line| labels.get(line as usize).cloned().unwrap_or_default())
        .draw()?;
    chart.draw_series([PathElement::new([(0.0, -1), (0.0, lines)], BLACK)])?;

    let rank_counts = distinct(rows.iter().map(|row| row.ranks));
    for (mode, ranks) in distinct(rows.iter().map(|row| (row.mode, row.ranks))) {
        let colour = COLOURS[rank_counts
            .iter()
            .take_while(|&&other| other != ranks)
            .count()
            % COLOURS.len()];
        let style = if mode == Mode::Eager {
            colour.filled()
        } else {
            colour.into()
        };
        let series = rows
            .iter()
            .filter(|row| (row.mode, row.ranks) == (mode, ranks));
        chart
            .draw_series(series.map(|row| Circle::new(place(row), 4, style)))?
            .label(format!("{ranks} rank(s), {}", mode.name()))
            .legend(move |(x, y)| Circle::new((x + 10, y), 4, style));
    }
    Ok(chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE)
        .draw()?)
}

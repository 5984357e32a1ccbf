//! One bar chart each for waits, rejections and service, by tenant.

use std::path::{Path, PathBuf};

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use tower::BoxError;

use super::report::{Outcome, Report, Row};

const COLOURS: [RGBColor; 3] =
    [RGBColor(150, 155, 165), RGBColor(230, 159, 0), RGBColor(0, 114, 178)];

type Measure = fn(&Row, &Outcome) -> f64;

pub fn draw(report: &Report, folder: &Path) -> Result<Vec<PathBuf>, BoxError> {
    let service = format!("Service in {}", report.service_unit());
    let plots: [(&str, &str, Measure); 3] = [
        ("waits.svg", "Median wait in seconds", |_, outcome| outcome.wait(50).unwrap_or(0.0)),
        ("rejections.svg", "Percent of requests rejected", |row, outcome| {
            100.0 * outcome.rejected as f64 / row.sent as f64
        }),
        ("service.svg", &service, |_, outcome| outcome.service),
    ];
    let files = plots.into_iter().map(|(name, title, measure)| {
        let file = folder.join(name);
        bars(report, &file, title, measure)
            .map_err(|error| format!("cannot draw {}: {error}", file.display()))?;
        Ok(file)
    });
    files.collect()
}

fn bars(report: &Report, file: &Path, title: &str, measure: Measure) -> Result<(), BoxError> {
    let values =
        report.rows.iter().flat_map(|row| row.outcomes.iter().map(|outcome| measure(row, outcome)));
    // The space above the bars is for the legend.
    let top = values.fold(0.001, f64::max) * 1.45;
    let canvas = SVGBackend::new(file, (900, 420)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(
            format!("{title}, by tenant, heaviest sender first ({} slots)", report.setup.capacity),
            ("sans-serif", 20),
        )
        .margin(12)
        .x_label_area_size(80)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..report.rows.len() as f64, 0.0..top)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .x_labels(0)
        .y_labels(6)
        .max_light_lines(0)
        .label_style(("sans-serif", 14))
        .draw()?;

    for (index, (rival, colour)) in report.setup.rivals.iter().zip(COLOURS).enumerate() {
        let bar = |(position, row): (usize, &Row)| {
            let left = position as f64 + 0.11 + 0.26 * index as f64;
            Rectangle::new(
                [(left, 0.0), (left + 0.26, measure(row, &row.outcomes[index]))],
                colour.filled(),
            )
        };
        let series = chart.draw_series(report.rows.iter().enumerate().map(bar))?;
        series
            .label(rival.name)
            .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 14, y + 5)], colour.filled()));
    }
    let upright =
        TextStyle::from(("sans-serif", 14).into_font().transform(FontTransform::Rotate270))
            .pos(Pos::new(HPos::Right, VPos::Center));
    for (position, row) in report.rows.iter().enumerate() {
        let (x, y) = chart.backend_coord(&(position as f64 + 0.5, 0.0));
        let ending: String =
            row.tenant.chars().skip(row.tenant.chars().count().saturating_sub(13)).collect();
        canvas.draw_text(&ending, &upright, (x, y + 6))?;
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE)
        .label_font(("sans-serif", 15))
        .draw()?;
    Ok(canvas.present()?)
}

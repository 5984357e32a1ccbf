//! Ceiling, goodput and latency over time, one above the other.

use std::path::Path;

use plotters::prelude::*;
use tower::BoxError;

use super::bench::{Record, Sample};

type Measure = fn(&Record, Sample) -> f64;

pub fn draw(records: &[Record], file: &Path) -> Result<(), BoxError> {
    let panels: [(&str, f64, Measure, Measure); 3] = [
        (
            "Ceiling (grey: what the backend serves at once)",
            140.0,
            |_, sample| sample.in_backend as f64,
            |record, _| record.phase.slots as f64,
        ),
        (
            "Goodput, % of ideal (grey: 90)",
            110.0,
            |record, sample| 100.0 * record.goodput(&[sample]),
            |_, _| 90.0,
        ),
        (
            "Latency in the backend, times unloaded (grey: 1.5)",
            5.0,
            |record, sample| record.latency(&[sample]),
            |_, _| 1.5,
        ),
    ];
    let samples = || {
        records.iter().flat_map(|record| record.samples.iter().map(move |&sample| (record, sample)))
    };
    let end = samples().last().map_or(1.0, |(_, sample)| sample.seconds);
    let canvas = SVGBackend::new(file, (900, 600)).into_drawing_area();
    canvas.fill(&WHITE)?;
    for (area, (title, top, measure, guide)) in canvas.split_evenly((3, 1)).iter().zip(panels) {
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 18))
            .margin(10)
            .x_label_area_size(24)
            .y_label_area_size(44)
            .build_cartesian_2d(0.0..end, 0.0..top)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .y_labels(6)
            .x_label_formatter(&|seconds| format!("{seconds} s"))
            .y_label_formatter(&|value| format!("{value}"))
            .label_style(("sans-serif", 14))
            .draw()?;
        for (line, colour) in [(guide, RGBColor(150, 155, 165)), (measure, RGBColor(0, 114, 178))] {
            let points = samples().map(|(record, sample)| (sample.seconds, line(record, sample)));
            chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
        }
    }
    Ok(canvas.present()?)
}

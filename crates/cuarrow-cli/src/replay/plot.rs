//! Live and reserved bytes over time, as a picture.

use std::error::Error as StdError;

use cuarrow::memory::diagnostics::ReplaySample;
use cuarrow::{Error, ErrorKind, Result};
use plotters::prelude::*;

/// A plot keeps between this many points and twice as many, once it has them.
const POINTS: usize = 1000;

#[derive(Default)]
pub struct Plot {
    /// Each stands for a run of samples: the time of the first, and the highest of each figure.
    points: Vec<ReplaySample>,
    last: ReplaySample,
    samples: usize,
    /// A run is two to this power samples long.
    halvings: u32,
}

fn merge(a: ReplaySample, b: ReplaySample) -> ReplaySample {
    ReplaySample {
        time: a.time,
        live_bytes: a.live_bytes.max(b.live_bytes),
        reserved_bytes: a.reserved_bytes.max(b.reserved_bytes),
    }
}

impl Plot {
    pub fn add(&mut self, sample: ReplaySample) {
        if self.samples >> self.halvings == 2 * POINTS {
            self.points = self.points.chunks_exact(2).map(|pair| merge(pair[0], pair[1])).collect();
            self.halvings += 1;
        }
        match self.points.get_mut(self.samples >> self.halvings) {
            Some(point) => *point = merge(*point, sample),
            None => self.points.push(sample),
        }
        (self.samples, self.last) = (self.samples + 1, sample);
    }

    pub fn to_svg(&self, title: &str) -> Result<String> {
        let mut svg = String::new();
        let drawn = self.draw(SVGBackend::with_string(&mut svg, (960, 480)), title);
        drawn.map_err(|cause| Error::new(ErrorKind::Io, format!("cannot draw the plot: {cause}")))?;
        Ok(svg)
    }

    fn draw(&self, canvas: SVGBackend<'_>, title: &str) -> Result<(), Box<dyn StdError>> {
        let top = self.points.iter().copied().fold(self.last, merge);
        let top = top.live_bytes.max(top.reserved_bytes).max(1);
        let (unit, scale) = [("GiB", 30), ("MiB", 20), ("KiB", 10)]
            .into_iter()
            .find(|(_, bits)| top >> bits > 1)
            .unwrap_or(("bytes", 0));
        let in_unit = |bytes: usize| bytes as f64 / (1_u64 << scale) as f64;
        let millis = |sample: &ReplaySample| sample.time.as_secs_f64() * 1e3;

        let area = canvas.into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(title, ("sans-serif", 20))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..millis(&self.last).max(0.001), 0.0..in_unit(top) * 1.1)?;
        chart.configure_mesh().max_light_lines(0).x_desc("ms into the log").y_desc(unit).draw()?;
        type Figure = fn(&ReplaySample) -> usize;
        let figures: [(_, _, Figure); 2] = [
            ("reserved", RGBColor(213, 94, 0), |sample| sample.reserved_bytes),
            ("live", RGBColor(0, 114, 178), |sample| sample.live_bytes),
        ];
        for (name, colour, figure) in figures {
            // Steps, since a figure holds until the next call.
            let ends = self.points.iter().skip(1).chain([&self.last]);
            let steps = self
                .points
                .iter()
                .zip(ends)
                .flat_map(|(point, end)| [point, end].map(|at| (millis(at), in_unit(figure(point)))));
            let line = LineSeries::new(
                steps.chain([(millis(&self.last), in_unit(figure(&self.last)))]),
                colour.stroke_width(2),
            );
            chart
                .draw_series(line)?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::LowerMiddle)
            .background_style(WHITE)
            .border_style(BLACK)
            .draw()?;
        Ok(area.present()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_keeps_its_peak_in_few_points() {
        let mut plot = Plot::default();
        (0..100_000).for_each(|step| {
            plot.add(ReplaySample {
                live_bytes: if step == 31_337 { 9 } else { 1 },
                ..ReplaySample::default()
            })
        });
        assert!((POINTS..=2 * POINTS).contains(&plot.points.len()));
        assert_eq!(plot.points.iter().position(|point| point.live_bytes == 9), Some(31_337 >> plot.halvings));
    }
}

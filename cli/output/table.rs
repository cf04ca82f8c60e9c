//! Tables for people.

use console::{measure_text_width, style};
use shared::base::text::printable;

/// Left-aligned columns under a dim header. A row may be shorter; its last cell sets no width.
pub fn table(header: &[&str], rows: Vec<Vec<String>>) -> String {
    let header = header.iter().map(|name| style(name).dim().to_string()).collect();
    let rows: Vec<Vec<String>> = [header].into_iter().chain(rows).collect();
    let width = |column: usize| {
        let cells = rows.iter().filter(|row| column + 1 < row.len());
        cells.map(|row| measure_text_width(&row[column])).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cell = |(text, width): (&String, &usize)| {
            format!("{text}{}  ", " ".repeat(width.saturating_sub(measure_text_width(text))))
        };
        row.iter().zip(&widths).map(cell).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

pub fn note(text: impl AsRef<str>) -> Vec<String> {
    vec![style(format!("  {}", printable(text.as_ref()))).yellow().to_string()]
}

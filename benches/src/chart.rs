//! The ratios as a bar chart.

use std::fmt::Write;

use crate::Measurement;

const LINE: usize = 18;
const TOP: usize = 48;
/// The width of one character of the monospaced font.
const CHARACTER: f64 = 7.3;
const BARS: f64 = 420.0;

/// Text that stays text inside XML, which has no way to write most control characters.
fn escaped(text: &str) -> String {
    let text = text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// An SVG image with a bar for each row: the best peer's time over polygemm's.
pub fn chart(device: &str, rows: &[Measurement]) -> String {
    let titles: Vec<_> = rows.iter().map(|row| Measurement::title(&row.suite, &row.label)).collect();
    let left = 20.0 + CHARACTER * titles.iter().map(|title| title.chars().count()).max().unwrap_or(0) as f64;
    let unit = BARS / rows.iter().filter_map(|row| row.ratio).fold(2.0, f64::max);
    let (width, height) = (left + BARS + 240.0, TOP + LINE * (rows.len() + 1));
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width:.0}' height='{height}' font-family='monospace' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='20' font-weight='bold'>Speed of polygemm over its best peer on {}</text>\n",
        escaped(device)
    );
    for (index, (row, title)) in rows.iter().zip(&titles).enumerate() {
        let (y, ratio) = (TOP + LINE * index, row.ratio.filter(|_| row.verified).unwrap_or(0.0));
        let note = match row.best_peer() {
            _ if !row.verified => "wrong result".into(),
            Some((peer, _)) => format!("{ratio:.2}x {peer}"),
            None => format!("{:.1} us, no peer", row.micros),
        };
        let (colour, bar) = (if ratio >= 1.0 { "#2a7ab0" } else { "#d0732c" }, ratio * unit);
        let _ = writeln!(
            svg,
            "<text x='10' y='{base}'>{}</text><rect x='{left:.1}' y='{y}' width='{bar:.1}' height='14' fill='{colour}'/>\
             <text x='{:.1}' y='{base}'>{}</text>",
            escaped(title),
            left + bar.max(unit) + 6.0,
            escaped(&note),
            base = y + 11,
        );
    }
    let (x, top, bottom) = (left + unit, TOP - 6, height - LINE);
    svg + &format!(
        "<path d='M{x:.1} {top}V{bottom}' stroke='black'/><text x='{x:.1}' y='{}' text-anchor='middle'>1x</text>\n</svg>\n",
        top - 3
    )
}

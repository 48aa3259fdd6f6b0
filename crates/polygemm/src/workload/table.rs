//! CSV as spreadsheets save it: finding the header and the separator, and reading cells' values.

use std::{cell::Cell, fmt::Display, ops::RangeInclusive};

use polygemm_core::environment;

use super::{MAX_ROWS, Row, columns};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header is among this many first rows that hold anything.
const HEADER_SEARCH: usize = 50;

/// The records that hold anything, each with its line.
fn records(text: &str, separator: u8) -> impl Iterator<Item = (u64, csv::StringRecord)> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
    // Text in memory with rows of any length gives no errors.
    let records = builder.from_reader(text.as_bytes()).into_records().flatten();
    records.filter(|record| record.iter().any(|cell| !cell.is_empty())).map(|record| {
        // A position is that of the blank lines before the record.
        let start = record.position().cloned().unwrap_or_else(csv::Position::new);
        let blank = text.as_bytes()[start.byte() as usize..].iter().take_while(|&&byte| byte == b'\n');
        (start.line() + blank.count() as u64, record)
    })
}

fn unquoted(cell: &str) -> &str {
    cell.trim_matches(|c: char| c.is_whitespace() || "\"'\u{feff}\u{200b}\u{1a}".contains(c))
}

fn column_name(cell: &str) -> String {
    unquoted(cell).to_lowercase().replace([' ', '-', '\u{a0}'], "_")
}

/// The column names, if the record is a header. A problem's row can hold names too, such as `n`, but has more numbers.
fn header(record: &csv::StringRecord) -> Option<Vec<String>> {
    let known = record.iter().filter(|cell| columns::ALL.contains(&&*column_name(cell))).count();
    let numbers = record.iter().filter(|cell| unquoted(cell).starts_with(|c: char| c.is_ascii_digit())).count();
    (known > numbers.max(1)).then(|| record.iter().map(column_name).collect())
}

fn check_header(names: &[String]) -> Result<(), String> {
    if let Some(twice) = columns::ALL.iter().find(|known| names.iter().filter(|name| name == known).count() > 1) {
        return Err(format!("there are two columns named `{twice}`"));
    }
    let unknown = names.iter().filter(|name| !name.is_empty() && !columns::ALL.contains(&name.as_str()));
    let unknown: Vec<_> = unknown.take(10).map(|name| shortened(name)).collect();
    if !unknown.is_empty() {
        environment::warn(format_args!("a workload has no columns {}, so they are ignored", unknown.join(", ")));
    }
    Ok(())
}

fn shortened(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}

pub(super) fn read(text: &str) -> Result<Vec<Row>, String> {
    let found = SEPARATORS.into_iter().filter_map(|separator| {
        records(text, separator)
            .take(HEADER_SEARCH)
            .find_map(|(line, record)| Some((line, separator, header(&record)?)))
    });
    let (first, separator, mut names) = found.min().ok_or_else(|| {
        format!("no header with columns such as m, n and k, or sets and queries, is in its first {HEADER_SEARCH} rows")
    })?;
    check_header(&names).map_err(|cause| format!("line {first}: {cause}"))?;
    let (mut rows, mut commented) = (Vec::new(), Vec::new());
    for (line, record) in records(text, separator).skip_while(|(line, _)| *line < first) {
        let at_line = |cause| format!("line {line}: {cause}");
        // Files that were joined end to end have a header each.
        if let Some(again) = header(&record) {
            if again != names {
                check_header(&again).map_err(at_line)?;
                names = again;
            }
        } else {
            let row = Cells::new(&names, &record, separator).and_then(|cells| cells.row());
            // Quotes keep a suite such as "#1", unless they hold a remark that a spreadsheet has quoted.
            let is_quoted =
                record.position().is_some_and(|at| text[at.byte() as usize..].trim_start().starts_with('"'));
            match (record[0].starts_with('#'), row) {
                (true, Ok(Some(_))) if !is_quoted => commented.push(line),
                (true, Err(_)) if !is_quoted || record.iter().skip(1).all(str::is_empty) => {}
                (_, row) => rows.extend(row.map_err(at_line)?),
            }
        }
        if rows.len() > MAX_ROWS {
            return Err(format!("it has more than the limit of {MAX_ROWS} rows"));
        }
    }
    if let [line, others @ ..] = &commented[..] {
        environment::warn(format_args!(
            "line {line} of a workload and {} more start with `#`, so their problems are left out; \
             to keep one, put its first cell in double quotes",
            others.len()
        ));
    }
    if rows.is_empty() { Err(format!("there are no rows below the header in line {first}")) } else { Ok(rows) }
}

/// The cells of one row.
pub(super) struct Cells<'a> {
    /// Each with its column and whether it has been read.
    filled: Vec<(&'a str, &'a str, Cell<bool>)>,
    separator: u8,
}

impl<'a> Cells<'a> {
    fn new(names: &'a [String], record: &'a csv::StringRecord, separator: u8) -> Result<Self, String> {
        if let Some(stray) = record.iter().skip(names.len()).find(|cell| !unquoted(cell).is_empty()) {
            let (cells, stray) = (record.len(), shortened(stray));
            return Err(format!("it has {cells} cells under {} columns, so {stray} has no column", names.len()));
        }
        let cells = record.iter().zip(names).map(|(cell, name)| (name.as_str(), unquoted(cell), Cell::new(false)));
        let filled = cells.filter(|(name, cell, _)| !cell.is_empty() && columns::ALL.contains(name)).collect();
        Ok(Self { filled, separator })
    }

    /// The row, unless the line holds only a note.
    fn row(&self) -> Result<Option<Row>, String> {
        let suite = self.text("suite").unwrap_or_default().to_owned();
        if self.filled.iter().all(|(.., used)| used.get()) {
            return Ok(None);
        }
        let problem = columns::read(self)?;
        match self.filled.iter().find(|(.., used)| !used.get()) {
            Some((name, ..)) => Err(format!("`{name}` means nothing in this {} row", problem.op().name())),
            None => Ok(Some(Row { suite, problem })),
        }
    }

    pub(super) fn text(&self, column: &str) -> Option<&'a str> {
        let (_, text, used) = self.filled.iter().find(|(name, ..)| *name == column)?;
        used.set(true);
        Some(text)
    }

    /// A cell's value, or `default` if it is empty or absent. `wanted` says what `parse` accepts.
    pub(super) fn value<T>(
        &self,
        column: &str,
        default: Option<T>,
        wanted: impl Display,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, String> {
        match self.text(column) {
            Some(text) => {
                parse(&text.to_lowercase()).ok_or_else(|| format!("`{column}` is {}, not {wanted}", shortened(text)))
            }
            None => default.ok_or_else(|| format!("`{column}` is missing: it is {wanted}")),
        }
    }

    pub(super) fn count(&self, column: &str, default: Option<u64>, range: RangeInclusive<u64>) -> Result<u64, String> {
        // "8.000" is eight in some countries and eight thousand in others. Where commas separate cells, none is decimal.
        let marks: &[char] = if self.separator == b',' { &['.'] } else { &['.', ','] };
        let before_zeros = self.text(column).and_then(|text| text.strip_suffix("000")?.strip_suffix(marks));
        if let Some(units) =
            before_zeros.and_then(|units| units.parse::<u16>().ok()).filter(|it| (1..1000).contains(it))
        {
            return Err(format!("`{column}` could be {units} or {units}000: write it in plain digits"));
        }
        let wanted = format_args!("a whole number from {} to {}", range.start(), range.end());
        self.value(column, default, wanted, |text| whole(text).filter(|count| range.contains(count)))
    }

    pub(super) fn share(&self, column: &str, default: Option<f64>) -> Result<f64, String> {
        self.value(column, default, "a share from 0 to 1, or a percentage with its sign", |text| {
            let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number.trim(), 100.0));
            Some(decimal(number)? / whole).filter(|share| (0.0..=1.0).contains(share))
        })
    }

    pub(super) fn choice<T: Copy>(&self, column: &str, default: Option<T>, of: &[(&str, T)]) -> Result<T, String> {
        let names: Vec<_> = of.iter().map(|(name, _)| *name).collect();
        self.value(column, default, format_args!("one of {}", names.join(", ")), |text| {
            of.iter().find(|(name, _)| *name == text).map(|(_, value)| *value)
        })
    }
}

fn decimal(text: &str) -> Option<f64> {
    text.replace(',', ".").parse().ok()
}

/// A whole number, maybe with grouped digits, zero decimals or an exponent.
pub(super) fn whole(text: &str) -> Option<u64> {
    let is_mark = |c: &char| ",. '\u{2019}_\u{a0}\u{202f}".contains(*c);
    let plain = text.chars().find(is_mark).and_then(|mark| ungrouped(text, mark));
    let number = decimal(plain.as_deref().unwrap_or(text))?;
    (number.fract() == 0.0 && (0.0..1e15).contains(&number)).then_some(number as u64)
}

/// A number without its marks, if they stand between groups of three digits.
fn ungrouped(text: &str, mark: char) -> Option<String> {
    let digits = |group: &str| group.bytes().take_while(u8::is_ascii_digit).count();
    let (first, rest) = text.split_once(mark)?;
    let is_grouped =
        (1..=3).contains(&first.len()) && !first.starts_with('0') && rest.split(mark).all(|it| digits(it) == 3);
    (is_grouped && !text.contains('e')).then(|| text.replace(mark, ""))
}

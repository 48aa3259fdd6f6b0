//! The report as JUnit XML.

use super::{CaseReport, Report, Status};

/// Text as an attribute's value. What XML cannot hold at all is replaced.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '<' | '>' | '&' | '"' | '\'' | '\n' | '\r' | '\t' => format!("&#{};", u32::from(c)),
        '\0'..' ' | '\u{fffe}' | '\u{ffff}' => char::REPLACEMENT_CHARACTER.into(),
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}

fn test_case(class: &str, name: &str, outcome: Option<(&str, &str)>) -> String {
    let outcome = outcome.map(|(tag, message)| format!("<{tag} message=\"{}\"/>", escaped(message)));
    format!(
        "    <testcase classname=\"{}\" name=\"{}\">{}</testcase>\n",
        escaped(class),
        escaped(name),
        outcome.unwrap_or_default()
    )
}

fn case(CaseReport { name, op, status, reason, failures, .. }: &CaseReport) -> String {
    let failures =
        failures.iter().map(|failure| format!("{}: {}\n{}", failure.kernel, failure.message, failure.command));
    let details = failures.chain(reason.clone()).collect::<Vec<_>>().join("\n");
    let outcome = match status {
        Status::Passed => None,
        Status::Failed => Some(("failure", details)),
        Status::Unsupported => Some(("skipped", format!("unsupported: {details}"))),
        Status::NotRun => Some(("skipped", format!("not run: {details}"))),
        Status::KnownFailure => Some(("skipped", format!("known failure: {details}"))),
    };
    test_case(op, name, outcome.as_ref().map(|(tag, message)| (*tag, &**message)))
}

impl Report {
    /// The report as JUnit XML. Each problem outside a case is a test case with an error.
    pub fn junit(&self) -> String {
        let Self { device, cases, problems, failed, .. } = self;
        let (tests, skipped) = (cases.len() + problems.len(), self.unsupported + self.not_run + self.known_failures);
        let ran_on = if device.emulated { "emulation" } else { "hardware" };
        let own = [
            ("polygemm", &*self.version),
            ("tier", &self.tier),
            ("backend", &device.backend),
            ("device", &device.name),
            ("ran_on", ran_on),
        ];
        let facts = own.into_iter().chain(device.facts.iter().map(|(key, value)| (&**key, &**value)));
        let properties: String = facts
            .map(|(key, value)| format!("      <property name=\"{}\" value=\"{}\"/>\n", escaped(key), escaped(value)))
            .collect();
        let (cases, errors): (String, String) = (
            cases.iter().map(case).collect(),
            problems.iter().map(|problem| test_case("run", problem, Some(("error", problem)))).collect(),
        );
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"polygemm conform\" \
             tests=\"{tests}\" failures=\"{failed}\" errors=\"{}\" skipped=\"{skipped}\" time=\"{:.3}\">\n    \
             <properties>\n{properties}    </properties>\n{cases}{errors}  </testsuite>\n</testsuites>\n",
            problems.len(),
            self.seconds.get("total").unwrap_or(&0.0),
        )
    }
}

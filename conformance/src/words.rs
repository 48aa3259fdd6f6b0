//! Cases as text: an op, then `key=value` words. The text alone decides a case's data, so it reproduces the case.

use std::str::FromStr;

use polygemm::{Error, Result};

/// The words of a description that have not been read yet.
pub(crate) struct Words<'a> {
    pub(crate) op: &'a str,
    /// A number that differs from one description to the next.
    pub(crate) seed: u64,
    pairs: Vec<(&'a str, &'a str)>,
}

/// The error for a description that makes no case.
pub(crate) fn invalid(reason: impl Into<String>) -> Error {
    Error::invalid("case", reason)
}

/// Parses the value of `key`.
pub(crate) fn parse<T: FromStr>(key: &str, value: &str) -> Result<T> {
    value.parse().map_err(|_| invalid(format!("{value:?} is no value for {key}")))
}

impl<'a> Words<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        let seed =
            text.split_whitespace().flat_map(str::bytes).fold(0, |seed, byte| crate::number::noise(seed, byte.into()));
        let mut words = text.split_whitespace();
        let op = words.next().unwrap_or_default();
        let mut this = Self { op, seed, pairs: words.map(|word| word.split_once('=').unwrap_or((word, ""))).collect() };
        // This word has done its job by changing the text.
        this.take("seed");
        this
    }

    /// The value of a key, which is empty for a bare word.
    pub(crate) fn take(&mut self, key: &str) -> Option<&'a str> {
        let position = self.pairs.iter().position(|(name, _)| *name == key)?;
        Some(self.pairs.remove(position).1)
    }

    pub(crate) fn optional<T: FromStr>(&mut self, key: &str) -> Result<Option<T>> {
        self.take(key).map(|value| parse(key, value)).transpose()
    }

    pub(crate) fn or<T: FromStr>(&mut self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// Two numbers as `AxB`, or one that `single` turns into two.
    pub(crate) fn pair(&mut self, key: &str, single: fn(usize) -> [usize; 2]) -> Result<Option<[usize; 2]>> {
        let pair = |value: &str| match value.split_once('x') {
            Some((first, second)) => Ok([parse(key, first)?, parse(key, second)?]),
            None => parse(key, value).map(single),
        };
        self.take(key).map(pair).transpose()
    }

    /// One of the named values; the first is the default.
    pub(crate) fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let value = self.take(key).unwrap_or(choices[0].0);
        choices.iter().find(|(name, _)| *name == value).map(|&(_, choice)| choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            invalid(format!("{key} is {value:?}, not one of {}", names.join(", ")))
        })
    }

    /// Refuses any word that was not read.
    pub(crate) fn finish(self) -> Result<()> {
        self.pairs.first().map_or(Ok(()), |(key, _)| Err(invalid(format!("{key:?} is unknown here, or repeated"))))
    }
}

//! Seeded damage to a file's bytes.

use fastrand::Rng;

/// The bytes after a few edits: a stretch is removed, repeated, or replaced by noise or by something that a reader heeds.
pub(crate) fn damaged(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    const MARKS: [&str; 16] = [
        ",",
        ";",
        "\t",
        "\n",
        "\r",
        "\"",
        "#",
        " ",
        "\0",
        "\u{feff}",
        "\u{a0}",
        "-",
        "0",
        "1e308",
        "nan",
        "4294967296",
    ];
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..=bytes.len());
        let stretch = start..bytes.len().min(start + rng.choice([0, 1, 1, 3, 40]).unwrap());
        let new = match rng.u8(..5) {
            0 => Vec::new(),
            1 => bytes[stretch.clone()].repeat(2),
            2 => vec![rng.u8(..)],
            _ => rng.choice(MARKS).unwrap().into(),
        };
        bytes.splice(stretch, new);
    }
    bytes
}

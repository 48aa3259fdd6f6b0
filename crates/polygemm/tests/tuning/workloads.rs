//! Workload files, as people save them.

use polygemm::workload::{self, MAX_FILE_BYTES, MAX_ROWS, Problem};

use crate::damage::damaged;

const CLEAN: &str =
    "suite,m,k,n,block,sparsity,dense_layout,dtype\nvit,3072,768,50432,32,0.8,t,bf16\nvit,64,64,1,16,0.5,n,f32\n";

fn refusal(text: &str) -> String {
    workload::parse(text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn a_file_reads_as_its_columns_say() {
    let rows = workload::parse(CLEAN.as_bytes()).unwrap();
    let Problem::Sparse(product, blocks) = rows[0].problem else { panic!("{rows:?}") };
    assert_eq!((rows.len(), rows[0].suite.as_str()), (2, "vit"));
    assert_eq!([product.m, product.n, product.k], [3072, 50432, 768]);
    assert_eq!((product.b.row, product.b.col, blocks.shape, blocks.count), (1, 768, [32, 32], 461));
}

#[test]
fn a_row_whose_cells_are_also_names_of_columns_is_no_header() {
    let rows = workload::parse(CLEAN.replace("vit", "sparsity").as_bytes()).unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &*row.suite)), ["sparsity"; 2]);
    assert_eq!(workload::parse(b"suite,m,n,k,layout,in,input\nbatch,1,2,3,nn,f32,out\n").unwrap().len(), 1);
}

#[test]
fn the_shipped_workloads_give_a_row_for_each_line() {
    for file in std::fs::read_dir("../../benches/workloads").unwrap() {
        let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
        assert_eq!(workload::parse(text.as_bytes()).unwrap().len(), text.lines().count() - 1, "{text}");
    }
}

#[test]
fn spreadsheets_forms_give_the_same_rows() {
    let utf16: Vec<_> =
        format!("\u{feff}{}", CLEAN.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms = [
        CLEAN.replace(',', ";").replace('.', ",").replace("50432", "50.432"),
        CLEAN.to_uppercase().replace("VIT", "vit").replace("DENSE_", "Dense "),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n,,,\r\n\r\n")),
        format!("sep=,\nMy shapes, v2\n\n{CLEAN}# done, for now\n#vit,64,64,8,16,0.5,n,f32\n"),
        CLEAN.replace("0.8", "80%").replace("3072", "\"3,072\"").replace("768", " 768.00 "),
        CLEAN.replace('\n', ",,\r"),
        CLEAN.replace("bf16\n", "bf16\nsuite,m,k,n,block,sparsity,dense_layout,dtype\n"),
        "dtype,n,m,k,note,suite,dense_layout,sparsity,block\nbf16,50432,3072,768,x,vit,t,.8,32\nf32,1,64,64,,vit,n,5e-1,16x16".into(),
    ];
    let clean = workload::parse(CLEAN.as_bytes()).unwrap();
    for form in forms.iter().map(String::as_bytes).chain([&utf16[..]]) {
        assert_eq!(workload::parse(form).as_ref(), Ok(&clean), "{}", String::from_utf8_lossy(form));
    }
}

#[test]
fn quotes_keep_a_suite_that_looks_like_a_comment() {
    for ending in ["\n", "\r\n\r\n", "\r"] {
        let text = (CLEAN.replace("vit", "\"#1\"") + "\"# done, for now\"\n").replace('\n', ending);
        let rows = workload::parse(text.as_bytes()).unwrap();
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &*row.suite)), ["#1"; 2]);
    }
}

#[test]
fn grouped_digits_have_their_value() {
    for (text, value) in [("\"8,000\"", 8000), ("8.000.000", 8_000_000), ("\"1,024.000\"", 1024), ("8E+06", 8_000_000)]
    {
        let rows = workload::parse(CLEAN.replace("50432", text).as_bytes()).unwrap();
        assert!(matches!(rows[0].problem, Problem::Sparse(product, _) if product.n == value), "{text}");
    }
}

#[test]
fn an_error_names_the_line_and_the_cause() {
    let cases = [
        (CLEAN.replace("f32", "fp33"), "line 3: `dtype` is \"fp33\""),
        (CLEAN.replace("\nvit,64,64", "\r\n\r\n\r\nvit,64,"), "line 5: `k` is missing"),
        (CLEAN.replace("\nvit,64,64", "\nvit,64,").replace('\n', "\r"), "line 3: `k` is missing"),
        (CLEAN.replace("vit", "\"#1\"").replace("f32", "fp33"), "line 3: `dtype` is \"fp33\""),
        (CLEAN.replace("0.8", "80"), "line 2: `sparsity` is \"80\""),
        (CLEAN.replace("0.8", "0,8"), "line 2: it has 9 cells"),
        (CLEAN.replace("50432", "8.000"), "line 2: `n` could be 8 or 8000"),
        (CLEAN.replace("50432", "0.500"), "line 2: `n` is \"0.500\""),
        (CLEAN.replace("50432", "-4"), "line 2: `n` is \"-4\""),
        (CLEAN.replace(",32,", ",50,"), "divides m = 3072"),
        (CLEAN.replace("50432", "999999999999"), "line 2: an operand has more than the limit"),
        (CLEAN.replace("suite", "M"), "line 1: there are two columns named `m`"),
        ("m,n,k,layout,in,ways\n1,1,1,nn,f32,4".into(), "line 2: `ways` means nothing in this gemm row"),
        ("m,n,k,layout,in,out\n1,1,1,nn,f32,f16".into(), "line 2: `out` is \"f16\", not one of f32"),
        ("m,n,k\n".into(), "no rows"),
        (String::new(), "no header"),
    ];
    for (text, cause) in cases {
        assert!(refusal(&text).contains(cause), "{text}: {}", refusal(&text));
    }
}

#[test]
fn the_limits_hold() {
    assert!(refusal(&" ".repeat(MAX_FILE_BYTES + 1)).contains("limit of 16 MiB"));
    let rows = |count| format!("m,n,k,layout,in\n{}", "1,1,1,nn,f32\n".repeat(count));
    assert_eq!(workload::parse(rows(MAX_ROWS).as_bytes()).unwrap().len(), MAX_ROWS);
    assert!(refusal(&rows(MAX_ROWS + 1)).contains("limit of 100000 rows"));
}

/// Checks that a file is refused briefly, or gives rows that read the same once they are written. Says which.
fn is_accepted(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let rows = workload::parse(bytes).inspect_err(|error| {
        let error = error.to_string();
        assert!(error.len() < 500 && (error.contains("line ") || error.contains("no header")), "{text}: {error}");
    });
    for row in rows.iter().flatten() {
        let again = workload::parse(&table(row.problem.columns()));
        assert_eq!(again.map(|rows| rows[0].problem.to_string()), Ok(row.problem.to_string()), "{text}");
    }
    rows.is_ok()
}

fn table<'a>(cells: impl IntoIterator<Item = (&'a str, String)>) -> Vec<u8> {
    let (names, values): (Vec<_>, Vec<_>) = cells.into_iter().unzip();
    format!("{}\n{}", names.join(","), values.join(",")).into()
}

#[test]
fn a_damaged_file_is_refused_or_gives_sound_rows() {
    log::set_max_level(log::LevelFilter::Warn);
    let mut rng = fastrand::Rng::with_seed(1);
    let accepted = (0..3000).filter(|_| is_accepted(&damaged(&mut rng, CLEAN.as_bytes()))).count();
    assert!((100..2900).contains(&accepted), "{accepted}");
}

#[test]
fn extreme_cells_are_refused_or_give_sound_rows() {
    const ROWS: [&str; 3] = [
        "outer_batch=2 batch=3 m=4 n=5 k=6 layout=nt in=f16 out=f32 input=matrix left_alpha=f32 left_strides=2 \
         a_strides=9 b_align=4 out_strides=2 input_strides=-1 activation=relu",
        "batch=2 m=64 n=5 k=32 block=16 sparsity=0.5 longest_row=2 dense_layout=t dtype=i8 b_strides=3 a_align=2",
        "sets=9 ways=4 queries=7 fill=0.5 hit_rate=1 invalid_rate=0 key_strides=2 tag_strides=-1 tag_align=8",
    ];
    const CELLS: &str = ",0,1,-1,2,0.999999,128,2147483647,2147483648,4294967296,1099511627776,-1099511627776,\
                         9223372036854775807,1e400,nan,1x1,0 0,1 2 3 4 5";
    let (mut rng, extremes) = (fastrand::Rng::with_seed(2), CELLS.split(',').collect::<Vec<_>>());
    let file =
        |row: &str| {
            let cells = row.split_whitespace().map(|cell| cell.split_once('=').unwrap());
            table(cells.map(|(name, usual)| {
                (name, if rng.u8(..7) == 0 { *rng.choice(&extremes).unwrap() } else { usual }.into())
            }))
        };
    let accepted = ROWS.into_iter().cycle().take(4000).map(file).filter(|file| is_accepted(file)).count();
    assert!((100..3900).contains(&accepted), "{accepted}");
}

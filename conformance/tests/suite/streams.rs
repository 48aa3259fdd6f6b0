//! The library's ordering of buffers across streams, on streams that put all work off.

use std::sync::atomic::Ordering;

use fastrand::Rng;

use crate::mock::{self, queues::LIVE_STREAMS};

#[test]
fn buffers_behave_as_if_there_were_one_stream_and_let_old_streams_go() {
    let device = mock::open().unwrap();
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let mut streams: Vec<_> = (0..3).map(|_| device.new_stream().unwrap()).collect();
        let mut buffers: Vec<_> =
            (0..4).map(|value| (streams[value as usize % 3].upload(&[value]).unwrap(), value)).collect();
        for step in 0..3000 {
            rng.shuffle(&mut streams);
            rng.shuffle(&mut buffers);
            let (stream, [(target, model), (source, value), ..]) = (&streams[0], &mut buffers[..]) else {
                unreachable!()
            };
            match rng.u8(..100) {
                0..45 => *model = stream.copy(source, 0..1, target, 0).map(|()| *value).unwrap(),
                45..65 => *model = stream.fill(target, step as u8).map(|()| step as u8).unwrap(),
                65..70 => assert_eq!(stream.download(target).unwrap(), [*model], "seed {seed}, step {step}"),
                70 if seed % 2 == 0 => (*target, *model) = (stream.zeros(1).unwrap(), 0),
                _ => streams[0] = device.new_stream().unwrap(),
            }
        }
        // A server's weights meet a new stream in every request.
        assert!(LIVE_STREAMS.load(Ordering::Relaxed) < 200, "{LIVE_STREAMS:?} streams are still alive");
    }
}

#[test]
fn a_table_with_streams_needs_every_event_entry() {
    let mut table = polygemm::backend::abi::table::<mock::Mock<false>>();
    table.elapsed = None;
    // SAFETY: the table is whole, and its entries are those of the sound mock.
    let error = unsafe { polygemm::Device::from_table(&table, 0) }.unwrap_err();
    assert!(error.to_string().contains("`elapsed`"), "{error}");
}

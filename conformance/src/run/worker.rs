//! The process that touches the device.

use std::{
    collections::HashMap,
    io::{self, BufRead, Write},
    panic, process,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
};

use polygemm::{Device, Error, OpId, Result, Stream};

use super::protocol::{Answer, Job, MARK, Message, Setup, Task};
use crate::{Case, Check, DEFAULT_KERNEL, DeviceReport, Fault, Session, cases, check::Note};

/// Cases that take more memory than this run one at a time.
const LARGE_BYTES: u64 = 1 << 30;

fn send(message: &Message) {
    let line = format!("{MARK}{}\n", serde_json::to_string(message).expect("messages are plain data"));
    let mut output = io::stdout().lock();
    if output.write_all(line.as_bytes()).and_then(|()| output.flush()).is_err() {
        // The run is gone, and with it the reason to work.
        process::exit(1);
    }
}

/// Ends the process without any clean-up, which a broken driver could hang in.
fn give_up(reason: String) -> ! {
    send(&Message::Fatal(reason));
    loop {
        // The run kills this process, or closes its input.
        thread::park();
    }
}

/// Serves the run that started this process, through standard input and output, on the device that `open` gives.
pub fn serve(open: impl FnOnce() -> Result<Device>) {
    panic::set_hook(Box::new(|panic| give_up(panic.to_string().replace('\n', " "))));
    let mut lines = io::stdin().lock().lines().map_while(io::Result::ok);
    let start = || {
        let setup = lines.next().and_then(|line| serde_json::from_str::<Setup>(&line).ok());
        let setup = setup.ok_or_else(|| Error::invalid("worker", "only a conformance run can start one"))?;
        let device = open()?;
        Ok((cases::load(setup.full, &setup.files)?, describe(&device)?, setup, device))
    };
    let (cases, report, setup, device) = match start() {
        Ok(started) => started,
        Err(error) => return send(&Message::Fatal(Error::to_string(&error))),
    };
    send(&Message::Ready(report));

    let cases: HashMap<_, _> = cases.iter().map(|Case { name, check }| (&**name, &**check)).collect();
    let (jobs, queue) = mpsc::channel::<(usize, Job)>();
    let (queue, busy) = (Mutex::new(queue), AtomicUsize::new(0));
    let lane = || {
        let stream = device.new_stream().unwrap_or_else(|error| give_up(error.to_string()));
        let next = || queue.lock().ok()?.recv().ok();
        while let Some((id, job)) = next() {
            let fault = work(&cases, &setup, &stream, id, &job).err();
            busy.fetch_sub(1, Ordering::SeqCst);
            send(&Message::Answer(id, Answer::Done(fault)));
        }
    };
    thread::scope(|scope| {
        let mut lanes = 0;
        for job in lines.map_while(|line| serde_json::from_str(&line).ok()).enumerate() {
            if busy.fetch_add(1, Ordering::SeqCst) == lanes {
                lanes += 1;
                scope.spawn(lane);
            }
            jobs.send(job).expect("the queue outlives this loop");
        }
        if busy.load(Ordering::SeqCst) > 0 {
            // The run has died, and a job may hang for ever.
            process::exit(1);
        }
        drop(jobs);
    });
}

fn describe(device: &Device) -> Result<DeviceReport> {
    let mut families = Vec::new();
    for &(op, _) in OpId::ALL {
        families.extend(device.families(op)?);
    }
    families.sort();
    families.dedup();
    Ok(DeviceReport {
        backend: device.backend().into(),
        ordinal: device.ordinal(),
        name: device.name().into(),
        emulated: device.is_emulated(),
        host_memory: device.has_host_memory(),
        facts: device.facts().clone(),
        families,
    })
}

fn work(cases: &HashMap<&str, &dyn Check>, setup: &Setup, stream: &Stream, id: usize, job: &Job) -> Result<(), Fault> {
    let described;
    let check = match cases.get(&*job.case) {
        Some(&check) => check,
        None => {
            described = cases::parse(&job.case)?;
            &*described
        }
    };
    // After a fault of the device every job fails, so no verdict may be sent.
    let check_device = || stream.synchronize().unwrap_or_else(|error| give_up(format!("the device was lost: {error}")));
    let tell = |note: Note| {
        if let Note::Verdict(Some(_)) = note {
            check_device();
        }
        send(&Message::Answer(id, Answer::Note(note)));
    };
    let done = match job.task {
        Task::Survey => {
            let mut names = vec![DEFAULT_KERNEL.to_owned()];
            let listed = check.outline(stream, &mut |call| call.candidates(stream).map(|found| names = found));
            listed.map(|()| send(&Message::Answer(id, Answer::Candidates(names)))).map_err(Fault::from)
        }
        Task::Compile => {
            let mut compile = |call: &dyn polygemm::Call| {
                job.kernels.iter().try_for_each(|name| call.plan_kernel(stream, name).map(drop))
            };
            check.outline(stream, &mut compile).map_err(Fault::from)
        }
        Task::Run => {
            static LARGE: Mutex<()> = Mutex::new(());
            let _alone = (check.profile().bytes > LARGE_BYTES).then(|| LARGE.lock());
            check.run(&mut Session { stream, tight: setup.tight, kernels: &job.kernels, tell: &tell })
        }
    };
    done.inspect_err(|_| check_device())
}

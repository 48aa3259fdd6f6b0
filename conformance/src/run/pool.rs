//! Worker processes, and what to make of one that crashes or hangs.
//!
//! A worker runs several jobs at once, because a GPU is fastest with one context. When it dies, each kernel that it
//! was running is tried again alone, so that only the guilty one fails.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, BufRead, BufReader, Write},
    panic,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use polygemm::{Error, Result};

use super::{
    family,
    protocol::{Answer, Job, MARK, Message, Setup, Task},
};
use crate::{DEFAULT_KERNEL, DeviceReport, Fault, check::Note};

/// How many workers a kernel, and a family, may take down before their other runs are given up.
const KERNEL_STRIKES: usize = 2;
const FAMILY_STRIKES: usize = 4;
/// The least time that a worker gets to start and to exit.
const STARTUP: Duration = Duration::from_secs(60);

/// What became of a job.
pub(super) enum News {
    Candidates(Vec<String>),
    Reached(String),
    /// A kernel's verdict; the fault of a survey has no kernel.
    Verdict {
        kernel: String,
        /// The unforced kernel whose step the check had come to, which a fault belongs to.
        step: Option<String>,
        fault: Option<Fault>,
        crashed: bool,
    },
}

/// A job, with the kernels that have no verdict yet.
struct Ticket {
    /// Its place in the caller's list.
    index: usize,
    job: Job,
    /// If it was running when a worker died: which death that was. It then runs alone.
    suspected: Option<usize>,
    /// See [`Note::Step`].
    step: Option<String>,
}

struct Worker {
    /// Tells its messages from those of the workers before it.
    serial: usize,
    process: Child,
    ready: bool,
    sent: usize,
    /// The running jobs by number, each with the time of its latest news.
    running: BTreeMap<usize, (Ticket, Instant)>,
}

impl Worker {
    fn write(&mut self, line: &impl serde::Serialize) {
        let line = serde_json::to_string(line).expect("jobs are plain data") + "\n";
        // A worker that cannot be written to has died, which the end of its output will tell.
        let _ = self.process.stdin.as_mut().map(|input| input.write_all(line.as_bytes()));
    }

    fn has_room(&self, ticket: &Ticket, width: usize) -> bool {
        let shares = ticket.suspected.is_none() && self.running.values().all(|(other, _)| other.suspected.is_none());
        self.ready && self.running.len() < if shares { width } else { 1 }
    }

    fn stop(&mut self) -> String {
        // Killing a process that has exited changes nothing, not even its status.
        let _ = self.process.kill();
        self.process.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A worker's serial number, and its next message; none at the end of its output.
type Event = (usize, Option<Message>);

pub(super) struct Pool<'a> {
    command: &'a dyn Fn() -> Command,
    setup: Setup,
    workers: Vec<Worker>,
    started: usize,
    events: (Sender<Event>, Receiver<Event>),
    queue: VecDeque<Ticket>,
    strikes: BTreeMap<String, usize>,
    /// Deaths of workers that no kernel has repeated alone, and failures to close the device.
    unexplained: Vec<Option<String>>,
    processes: usize,
    width: usize,
    /// How long a job may stay silent.
    pub(super) timeout: Duration,
}

impl<'a> Pool<'a> {
    /// Starts the first worker, which says what the device is.
    pub(super) fn start(command: &'a dyn Fn() -> Command, setup: Setup) -> Result<(Self, DeviceReport)> {
        let (workers, queue, strikes, unexplained) = Default::default();
        let (events, timeout) = (mpsc::channel(), STARTUP);
        let mut this = Self {
            command,
            setup,
            workers,
            started: 0,
            events,
            queue,
            strikes,
            unexplained,
            processes: 1,
            width: 1,
            timeout,
        };
        this.spawn()?;
        let reason = match this.events.1.recv_timeout(5 * STARTUP) {
            Ok((_, Some(Message::Ready(device)))) => {
                this.workers[0].ready = true;
                return Ok((this, device));
            }
            Ok((_, Some(Message::Fatal(reason)))) => reason,
            _ => format!("the worker did not get as far as opening the device ({})", this.workers[0].stop()),
        };
        Err(Error::Unavailable(reason))
    }

    fn spawn(&mut self) -> Result<()> {
        let spawned = (self.command)().stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = spawned.map_err(|error| Error::Unavailable(format!("cannot start a worker: {error}")))?;
        let (output, events, serial) =
            (process.stdout.take().expect("it is piped"), self.events.0.clone(), self.started);
        thread::spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(io::Result::ok) {
                let line = String::from_utf8_lossy(&line);
                let (printed, message) = line.split_once(MARK).unwrap_or((&line, ""));
                if !printed.is_empty() {
                    // A test harness captures only what this macro prints, but it panics if nobody reads.
                    let _ = panic::catch_unwind(|| eprintln!("{printed}"));
                }
                // Nobody listens once the run is over.
                let _ = serde_json::from_str(message).map(|message| events.send((serial, Some(message))));
            }
            let _ = events.send((serial, None));
        });
        let mut worker = Worker { serial, process, ready: false, sent: 0, running: BTreeMap::new() };
        worker.write(&self.setup);
        self.workers.push(worker);
        self.started += 1;
        Ok(())
    }

    /// Runs jobs until all are done, or until `deadline`. `hear` gets each job's news, with its place in the list.
    pub(super) fn run(
        &mut self,
        jobs: Vec<Job>,
        deadline: Option<Instant>,
        hear: &mut dyn FnMut(usize, News),
    ) -> Result<()> {
        self.queue = jobs
            .into_iter()
            .enumerate()
            .map(|(index, job)| Ticket { index, job, suspected: None, step: None })
            .collect();
        let mut heard = Instant::now();
        loop {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                self.workers.retain(|worker| worker.running.is_empty());
                return Ok(());
            }
            self.hand_out(hear)?;
            if self.queue.is_empty() && self.workers.iter().all(|worker| worker.running.is_empty()) {
                return Ok(());
            }
            if let Ok((serial, message)) = self.events.1.recv_timeout(Duration::from_millis(100)) {
                heard = Instant::now();
                if let Some(worker) = self.workers.iter().position(|worker| worker.serial == serial) {
                    self.receive(worker, message, hear)?;
                }
            } else if heard.elapsed() > self.timeout.max(STARTUP) && self.workers.iter().all(|worker| !worker.ready) {
                return Err(Error::Unavailable("the device no longer opens".into()));
            }
            let late = |worker: &Worker| worker.running.values().any(|(_, since)| since.elapsed() > self.timeout);
            if let Some(worker) = self.workers.iter().position(late) {
                self.bury(worker, Some(format!("it hung: no answer in {:?}", self.timeout)), hear)?;
            }
        }
    }

    fn hand_out(&mut self, hear: &mut dyn FnMut(usize, News)) -> Result<()> {
        while !self.queue.is_empty() && self.workers.len() < self.processes {
            self.spawn()?;
        }
        while let Some(mut ticket) = self.queue.pop_front() {
            let Some(worker) = self.workers.iter_mut().find(|worker| worker.has_room(&ticket, self.width)) else {
                self.queue.push_front(ticket);
                break;
            };
            let struck = |key: &str, most| self.strikes.get(key).is_some_and(|&strikes| strikes >= most);
            let banned =
                |kernel: &mut String| struck(kernel, KERNEL_STRIKES) || struck(&family_key(kernel), FAMILY_STRIKES);
            for kernel in ticket.job.kernels.extract_if(.., banned) {
                ticket.suspected.inspect(|&death| self.unexplained[death] = None);
                let fault = Some(Fault::NotRun(format!("{kernel} or its family keeps crashing or hanging")));
                hear(ticket.index, News::Verdict { kernel, step: None, fault, crashed: false });
            }
            if ticket.job.task == Task::Survey || !ticket.job.kernels.is_empty() {
                worker.write(&ticket.job);
                worker.running.insert(worker.sent, (ticket, Instant::now()));
                worker.sent += 1;
            }
        }
        Ok(())
    }

    fn receive(&mut self, worker: usize, message: Option<Message>, hear: &mut dyn FnMut(usize, News)) -> Result<()> {
        let (id, answer) = match message {
            None => return self.bury(worker, None, hear),
            Some(Message::Fatal(reason)) => return self.bury(worker, Some(reason), hear),
            Some(Message::Ready(_)) => {
                self.workers[worker].ready = true;
                return Ok(());
            }
            Some(Message::Answer(id, answer)) => (id, answer),
        };
        let running = &mut self.workers[worker].running;
        let Some((Ticket { index, job, step, .. }, since)) = running.get_mut(&id) else { return Ok(()) };
        *since = Instant::now();
        let verdict = |kernel, step, fault| News::Verdict { kernel, step, fault, crashed: false };
        match answer {
            Answer::Candidates(names) => hear(*index, News::Candidates(names)),
            Answer::Note(Note::Step(kernel)) => *step = kernel,
            Answer::Note(Note::Reached(kernel)) => hear(*index, News::Reached(kernel)),
            Answer::Note(Note::Verdict(fault)) => hear(*index, verdict(job.kernels.remove(0), step.take(), fault)),
            Answer::Done(fault) => {
                if job.task == Task::Survey && fault.is_some() {
                    job.kernels.push(DEFAULT_KERNEL.into());
                }
                let unreported = (job.task == Task::Run).then(|| Fault::Wrong("the check gave no verdict".into()));
                let fault = fault.or(unreported);
                job.kernels.drain(..).for_each(|kernel| hear(*index, verdict(kernel, None, fault.clone())));
                running.remove(&id);
            }
        }
        Ok(())
    }

    /// Deals with the jobs of a worker that has died, or has to.
    fn bury(&mut self, worker: usize, reason: Option<String>, hear: &mut dyn FnMut(usize, News)) -> Result<()> {
        let mut worker = self.workers.swap_remove(worker);
        let status = worker.stop();
        let reason = reason.unwrap_or_else(|| format!("it crashed ({status})"));
        if !worker.ready && self.workers.iter().any(|other| other.ready) {
            // A GPU can be set to admit only one process.
            self.processes = self.workers.len();
            return Ok(());
        } else if !worker.ready {
            return Err(Error::Unavailable(format!("the device no longer opens: {reason}")));
        }
        let (alone, death, mut suspects) = (worker.running.len() == 1, self.unexplained.len(), Vec::new());
        for (Ticket { index, mut job, suspected, step }, _) in std::mem::take(&mut worker.running).into_values() {
            let rest = job.kernels.split_off(job.kernels.len().min(1));
            if !rest.is_empty() {
                self.queue.push_back(Ticket {
                    index,
                    job: Job { kernels: rest, ..job.clone() },
                    suspected: None,
                    step: None,
                });
            }
            let kernel = job.kernels.first().map_or(DEFAULT_KERNEL, String::as_str).to_owned();
            if alone {
                suspected.inspect(|&death| self.unexplained[death] = None);
                for key in [family_key(&kernel), kernel.clone()] {
                    *self.strikes.entry(key).or_default() += 1;
                }
                hear(index, News::Verdict { kernel, step, fault: Some(Fault::Wrong(reason.clone())), crashed: true });
            } else {
                suspects.push(format!("{kernel} on {}", job.case));
                self.queue.push_front(Ticket { index, job, suspected: Some(death), step: None });
            }
        }
        if !alone {
            let running = if suspects.is_empty() { "nothing".into() } else { suspects.join("; ") };
            self.unexplained.push(Some(format!(
                "a worker died, and no kernel repeated that alone: {reason}. It was running {running}"
            )));
        }
        Ok(())
    }

    /// Sets how many workers there are, and how many jobs each runs at once. The others close the device and exit.
    pub(super) fn resize(&mut self, processes: usize, width: usize) {
        (self.processes, self.width) = (processes, width);
        let mut leaving = self.workers.split_off(processes.min(self.workers.len()));
        leaving.iter_mut().for_each(|worker| drop(worker.process.stdin.take()));
        let mut for_others = Vec::new();
        while !leaving.is_empty() {
            let Ok((serial, message)) = self.events.1.recv_timeout(self.timeout.max(STARTUP)) else {
                self.unexplained.push(Some("a worker hung while it closed the device".into()));
                break;
            };
            let Some(worker) = leaving.iter().position(|worker| worker.serial == serial) else {
                for_others.push((serial, message));
                continue;
            };
            let problem = match message {
                Some(Message::Fatal(reason)) => leaving[worker].ready.then_some(reason),
                Some(_) => continue,
                None => leaving[worker]
                    .process
                    .wait()
                    .ok()
                    .filter(|status| !status.success())
                    .map(|status| status.to_string()),
            };
            leaving.swap_remove(worker);
            self.unexplained
                .push(problem.map(|problem| format!("a worker failed while it closed the device: {problem}")));
        }
        for_others.into_iter().for_each(|event| _ = self.events.0.send(event));
    }

    /// How many jobs run at once.
    pub(super) fn capacity(&self) -> usize {
        self.processes * self.width
    }

    /// Lets all workers exit. Returns what went wrong outside any one case.
    pub(super) fn finish(mut self) -> Vec<String> {
        self.resize(0, 0);
        self.unexplained.into_iter().flatten().collect()
    }
}

fn family_key(kernel: &str) -> String {
    format!("{}:*", family(kernel))
}

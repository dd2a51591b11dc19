finding: {file: toy.py, line_has: "trainer.fit"}
source:
  package: lightning
  file: lightning/fabric/strategies/launchers/multiprocessing.py
  has: "def _check_missing_main_guard"
not_run: the test harness forks its ranks, so they have no main module to re-import

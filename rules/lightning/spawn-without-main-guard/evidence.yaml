finding: {file: toy.py, line_has: "trainer.fit"}
source:
  package: lightning
  file: lightning/fabric/strategies/launchers/multiprocessing.py
  has: "def _check_missing_main_guard"
not_run: a rank that is forked for a replay has no main module to import again

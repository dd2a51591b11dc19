finding: {file: run.sh, line_has: "LOCAL_RANK"}
source:
  package: lightning
  file: lightning/fabric/plugins/environments/lightning.py
  has: "return \"LOCAL_RANK\" in os.environ"
not_run: its only symptom is a 30-minute timeout

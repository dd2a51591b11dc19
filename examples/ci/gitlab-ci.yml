# Fill in: the CI variable ZDOCTOR (a wheel, or git+URL@REV of zdoctor), your script and GPU count.
# Then save it as .gitlab-ci.yml.
default:
  before_script:
    - pip install "$ZDOCTOR"

check:
  image: python:3.12
  script:
    - zdoctor check . --gpus 8 --also junit=check.xml --also html=check.html
  artifacts:
    when: always
    paths: [check.html]
    reports:
      junit: check.xml

# On a runner that has the GPUs, and the job's own torch.
probe:
  needs: [check]
  tags: [gpu]
  script:
    - zdoctor probe train.py --gpus 8 --timeout 600 --log-dir probe-logs --also junit=probe.xml --also html=probe.html
  artifacts:
    when: always
    paths: [probe.html, probe-logs]
    reports:
      junit: probe.xml
